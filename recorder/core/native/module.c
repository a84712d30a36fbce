/* The module, and the Core class. A core lives as long as its process. */
#include "core.h"

struct Names names;
PyTypeObject *thread_type, *site_type, *call_type;

void free_object(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

static PyObject *none_unless_failed(int status)
{
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *core_reset(Core *self, PyObject *Py_UNUSED(unused))
{
    ThreadState *thread = current_thread(self);
    if (!thread)
        return NULL;
    Py_CLEAR(self->ring.owner);
    start_clock(self);
    PyMem_Free(self->stamps);
    self->stamps = NULL;
    self->stamp_count = self->used_gradients = self->backward_passes = 0;
    self->has_backlog = true;
    Py_CLEAR(self->last_thread);
    PyDict_Clear(self->plans);
    PyDict_Clear(self->changes);
    PyDict_Clear(self->last_values);
    return none_unless_failed(PyList_SetSlice(thread->calls, 0, PY_SSIZE_T_MAX, NULL));
}

static int bind(Context *context, PyObject *manager)
{
    PyObject *enter = PyObject_GetAttrString(manager, "__enter__");
    PyObject *exit = enter ? PyObject_GetAttrString(manager, "__exit__") : NULL;
    if (!exit) {
        Py_XDECREF(enter);
        return -1;
    }
    replace(&context->enter, enter);
    replace(&context->exit, exit);
    return 0;
}

static PyObject *core_protect(Core *self, PyObject *args)
{
    PyObject *lock, *isolation;
    if (!PyArg_ParseTuple(args, "OO", &lock, &isolation) || bind(&self->lock, lock) < 0)
        return NULL;
    return none_unless_failed(bind(&self->isolation, isolation));
}

static PyObject *core_site(Core *self, PyObject *args)
{
    PyObject *describe, *fail;
    int is_method;
    if (!PyArg_ParseTuple(args, "OOp", &describe, &fail, &is_method))
        return NULL;
    if (!self->isolation.exit) {
        PyErr_SetString(PyExc_RuntimeError, "protect() must be called first");
        return NULL;
    }
    Site *site = (Site *)PyType_GenericAlloc(site_type, 0);
    if (site) {
        site->core = (Core *)Py_NewRef((PyObject *)self);
        site->describe = Py_NewRef(describe);
        site->fail = Py_NewRef(fail);
        site->is_method = is_method;
    }
    return (PyObject *)site;
}

static PyObject *core_stack_key(Core *Py_UNUSED(self), PyObject *Py_UNUSED(unused))
{
    return stack_key(NULL, 0);
}

static PyObject *core_attach(Core *self, PyObject *ring)
{
    return none_unless_failed(attach_ring(self, ring));
}

static PyObject *core_restart_clock(Core *self, PyObject *Py_UNUSED(unused))
{
    self->next_clock_tick = 0;
    Py_RETURN_NONE;
}

static PyObject *core_append(Core *self, PyObject *args)
{
    PyObject *row;
    int is_timed;
    int fitted = PyArg_ParseTuple(args, "Sp", &row, &is_timed) ? append_row(self, row, is_timed) : -1;
    return fitted < 0 ? NULL : PyBool_FromLong(fitted);
}

static PyObject *core_write(Core *self, PyObject *args)
{
    PyObject *row;
    int is_timed;
    if (!PyArg_ParseTuple(args, "Sp", &row, &is_timed))
        return NULL;
    return none_unless_failed(write_row(self, row, is_timed));
}

static PyObject *core_addresses(Core *Py_UNUSED(self), PyObject *tensors)
{
    return addresses_of(tensors);
}

static PyObject *core_gradient_state(Core *self, PyObject *parameter)
{
    Py_ssize_t id = PyLong_AsSsize_t(parameter);
    if (PyErr_Occurred())
        return NULL;
    return PyLong_FromLong(id >= 0 && id < self->stamp_count ? self->stamps[id].state : GRADIENT_NONE);
}

static PyObject *core_thread(Core *self, void *Py_UNUSED(unused))
{
    return Py_XNewRef((PyObject *)current_thread(self));
}

static PyObject *core_name(Core *Py_UNUSED(self), void *Py_UNUSED(unused))
{
    return PyUnicode_FromString("c");
}

#define OBJECT_FIELDS(X)                                                                       \
    X(catch_up) X(on_full) X(on_raise) X(on_step) X(on_close) X(describe_change) X(tensors) X(claims)

static void core_dealloc(Core *self)
{
#define RELEASE(field) Py_XDECREF(self->field);
    OBJECT_FIELDS(RELEASE)
    RELEASE(settings) RELEASE(plans) RELEASE(changes) RELEASE(last_values)
    RELEASE(updates_since_primary) RELEASE(last_thread) RELEASE(ring.owner)
    RELEASE(lock.enter) RELEASE(lock.exit) RELEASE(isolation.enter) RELEASE(isolation.exit)
    PyMem_Free(self->stamps);
    free_object((PyObject *)self);
}

static PyObject *core_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *settings;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &settings))
        return NULL;
    Core *self = (Core *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->settings = Py_NewRef(settings);
#define SET_TO_NONE(field) self->field = Py_NewRef(Py_None);
    OBJECT_FIELDS(SET_TO_NONE)
    bool is_ready =
        PyArg_ParseTuple(settings, "OSO!O!O!LLL", &self->pack, &self->return_row, &PyTuple_Type,
                         &self->clock_fields, &PyTuple_Type, &self->step_end_fields, &PyTuple_Type,
                         &self->action_types, &self->tick_microseconds,
                         &self->ticks_between_clocks, &self->wake_ticks) &&
        (self->plans = PyDict_New()) && (self->changes = PyDict_New()) &&
        (self->last_values = PyDict_New()) && (self->updates_since_primary = PyDict_New()) &&
        discard(core_reset(self, NULL)) == 0;
    if (!is_ready)
        Py_CLEAR(self);
    return (PyObject *)self;
}

static PyMethodDef core_methods[] = {
    {"reset", (PyCFunction)core_reset, METH_NOARGS, NULL},
    {"protect", (PyCFunction)core_protect, METH_VARARGS, NULL},
    {"site", (PyCFunction)core_site, METH_VARARGS, NULL},
    {"stack_key", (PyCFunction)core_stack_key, METH_NOARGS, NULL},
    {"attach", (PyCFunction)core_attach, METH_O, NULL},
    {"restart_clock", (PyCFunction)core_restart_clock, METH_NOARGS, NULL},
    {"append", (PyCFunction)core_append, METH_VARARGS, NULL},
    {"write", (PyCFunction)core_write, METH_VARARGS, NULL},
    {"addresses", (PyCFunction)core_addresses, METH_O, NULL},
    {"gradient_state", (PyCFunction)core_gradient_state, METH_O, NULL},
    {0},
};

#define MEMBER(field, type, flags) {#field, type, offsetof(Core, field), flags, NULL},
#define OBJECT_MEMBER(field) MEMBER(field, T_OBJECT_EX, 0)

static PyMemberDef core_members[] = {
    OBJECT_FIELDS(OBJECT_MEMBER)
    MEMBER(last_thread, T_OBJECT, 0)
    MEMBER(plans, T_OBJECT, READONLY)
    MEMBER(changes, T_OBJECT, READONLY)
    MEMBER(last_values, T_OBJECT, READONLY)
    MEMBER(inspecting, T_BOOL, 0)
    MEMBER(has_backlog, T_BOOL, 0)
    MEMBER(is_ending, T_BOOL, READONLY)
    MEMBER(step, T_LONGLONG, READONLY)
    MEMBER(wake_step, T_LONGLONG, 0)
    MEMBER(updates, T_LONGLONG, READONLY)
    MEMBER(primary, T_LONGLONG, 0)
    MEMBER(previous, T_LONGLONG, READONLY)
    MEMBER(backward_passes, T_LONGLONG, READONLY)
    MEMBER(used_gradients, T_PYSSIZET, READONLY)
    {0},
};

static PyGetSetDef core_properties[] = {
    {"thread", (getter)core_thread, NULL, NULL, NULL},
    {"name", (getter)core_name, NULL, NULL, NULL},
    {0},
};

static PyType_Slot core_slots[] = {
    {Py_tp_new, core_new},         {Py_tp_dealloc, core_dealloc},   {Py_tp_methods, core_methods},
    {Py_tp_members, core_members}, {Py_tp_getset, core_properties}, {0},
};

static PyType_Spec core_spec = {"_core.Core", sizeof(Core), 0, Py_TPFLAGS_DEFAULT, core_slots};

static bool make_type(PyTypeObject **type, PyType_Spec *spec)
{
    return *type || (*type = (PyTypeObject *)PyType_FromSpec(spec));
}

/* A process may load the package under two names, which then share these names and types. */
static int execute(PyObject *module)
{
    static PyTypeObject *core_type;
#define INTERN(name) (names.name || (names.name = PyUnicode_InternFromString(#name))) &&
    bool is_ready = NAMES(INTERN) make_type(&thread_type, &thread_spec) &&
                    make_type(&site_type, &site_spec) && make_type(&call_type, &call_spec) &&
                    make_type(&core_type, &core_spec);
    return is_ready ? PyModule_AddType(module, core_type) : -1;
}

static PyModuleDef_Slot module_slots[] = {{Py_mod_exec, execute}, {0}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_core", .m_slots = module_slots};

PyMODINIT_FUNC PyInit__core(void)
{
    return PyModuleDef_Init(&definition);
}
