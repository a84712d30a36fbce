/* The module, and the Core class. A core lives as long as its process. */
#include "core.h"

struct Names names;
PyTypeObject *thread_type, *site_type, *call_type, *plan_type;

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
    Py_CLEAR(thread->innermost);
    self->generation++;
    PyDict_Clear(self->plans);
    PyDict_Clear(self->changes);
    PyDict_Clear(self->last_values);
    Py_RETURN_NONE;
}

/* A converter for PyArg_ParseTuple. */
static int to_getter(PyObject *descriptor, Getter *getter)
{
    *getter = (Getter){descriptor, PyType_GetSlot(Py_TYPE(descriptor), Py_tp_descr_get)};
    return getter->get ? 1 : type_error("expected a descriptor") + 1;
}

static PyObject *core_use_torch(Core *self, PyObject *args)
{
    Tensors t = {0};
    PyObject *unused_isolation, *earlier = self->tensors.source;
    if (!PyArg_ParseTuple(args, "O!O", &PyTuple_Type, &t.source, &unused_isolation) ||
        !PyArg_ParseTuple(t.source, "O!OO&O&O&O&O&OOOO", &PyType_Type, &t.type, &t.float32,
                          to_getter, &t.grad, to_getter, &t.version, to_getter, &t.dtype, to_getter,
                          &t.is_cpu, to_getter, &t.ndim, &t.storage_offset, &t.data_ptr,
                          &t.next_sequence, &t.no_overrides))
        return NULL;
    Py_INCREF(t.source);
    self->tensors = t;
    Py_XDECREF(earlier);
    Py_RETURN_NONE;
}

static PyObject *core_compile(Core *self, PyObject *plan)
{
    self->generation++; /* the caller is about to store it */
    return compile_plan(self, plan);
}

static PyObject *core_forget_plans(Core *self, PyObject *Py_UNUSED(unused))
{
    self->generation++;
    PyDict_Clear(self->plans);
    Py_RETURN_NONE;
}

static PyObject *core_site(Core *self, PyObject *args)
{
    PyObject *describe, *fail;
    int is_method;
    if (!PyArg_ParseTuple(args, "OOp", &describe, &fail, &is_method))
        return NULL;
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
    uint64_t hash = 0;
    return hash_stack((PyObject *)PyEval_GetFrame(), &hash) < 0 ? NULL
                                                                : PyLong_FromUnsignedLongLong(hash);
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
    Bytes row;
    int is_timed;
    if (!PyArg_ParseTuple(args, "O&p", BYTES(row), &is_timed))
        return NULL;
    return PyBool_FromLong(append_row(self, row, NO_BYTES, is_timed));
}

static PyObject *core_write(Core *self, PyObject *args)
{
    Bytes row;
    int is_timed;
    ThreadState *thread = current_thread(self);
    if (!thread || !PyArg_ParseTuple(args, "O&p", BYTES(row), &is_timed))
        return NULL;
    return none_unless_failed(write_row(self, thread, row, NO_BYTES, is_timed));
}

PyObject *core_addresses(PyObject *Py_UNUSED(self), PyObject *tensors)
{
    return addresses_of(tensors);
}

static PyObject *core_gradient_state(Core *self, PyObject *parameter)
{
    Py_ssize_t id = PyLong_AsSsize_t(parameter);
    if (PyErr_Occurred())
        return NULL;
    return PyLong_FromLong(id >= 0 && id < self->stamp_count ? self->stamps[id].state
                                                             : GRADIENT_NONE);
}

static PyObject *core_thread(Core *self, void *Py_UNUSED(unused))
{
    return Py_XNewRef((PyObject *)current_thread(self));
}

static PyObject *core_name(Core *Py_UNUSED(self), void *Py_UNUSED(unused))
{
    return PyUnicode_FromString("c");
}

static void core_dealloc(Core *self)
{
    void *owned[] = {self->settings,       self->no_exception,
                     self->tensors.source, self->ring.owner,
                     self->catch_up,       self->on_full,
                     self->on_raise,       self->on_step,
                     self->on_close,       self->describe_change,
                     self->plans,          self->changes,
                     self->last_values,    self->updates_since_primary,
                     self->claims,         self->lock,
                     self->last_thread,    self->recent_thread};
    for (Py_ssize_t i = 0; i < LENGTH(owned); i++)
        Py_XDECREF((PyObject *)owned[i]);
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
    PyObject **callbacks[] = {&self->catch_up, &self->on_full,  &self->on_raise,
                              &self->on_step,  &self->on_close, &self->describe_change};
    for (Py_ssize_t i = 0; i < LENGTH(callbacks); i++)
        *callbacks[i] = Py_NewRef(Py_None);
    bool is_ready =
        PyArg_ParseTuple(settings, "OO&O&O&O!LLLO", &self->pack, BYTES(self->return_row),
                         BYTES(self->clock_start), BYTES(self->step_end_start), &PyTuple_Type,
                         &self->action_types, &self->tick_microseconds, &self->ticks_between_clocks,
                         &self->wake_ticks, &self->is_the_jobs) &&
        (self->plans = PyDict_New()) && (self->last_values = PyDict_New()) &&
        (self->changes = PyDict_New()) && (self->updates_since_primary = PyDict_New()) &&
        (self->no_exception = PyTuple_Pack(3, Py_None, Py_None, Py_None)) &&
        discard(core_reset(self, NULL)) == 0;
    if (!is_ready)
        Py_CLEAR(self);
    return (PyObject *)self;
}

static PyMethodDef core_methods[] = {
    {"reset", (PyCFunction)core_reset, METH_NOARGS, NULL},
    {"use_torch", (PyCFunction)core_use_torch, METH_VARARGS, NULL},
    {"compile", (PyCFunction)core_compile, METH_O, NULL},
    {"forget_plans", (PyCFunction)core_forget_plans, METH_NOARGS, NULL},
    {"site", (PyCFunction)core_site, METH_VARARGS, NULL},
    {"stack_key", (PyCFunction)core_stack_key, METH_NOARGS, NULL},
    {"attach", (PyCFunction)core_attach, METH_O, NULL},
    {"restart_clock", (PyCFunction)core_restart_clock, METH_NOARGS, NULL},
    {"append", (PyCFunction)core_append, METH_VARARGS, NULL},
    {"write", (PyCFunction)core_write, METH_VARARGS, NULL},
    {"addresses", core_addresses, METH_O, NULL},
    {"gradient_state", (PyCFunction)core_gradient_state, METH_O, NULL},
    {0},
};

#define MEMBER(field, type, flags) {#field, type, offsetof(Core, field), flags, NULL}

static PyMemberDef core_members[] = {
    MEMBER(catch_up, T_OBJECT, 0),
    MEMBER(on_full, T_OBJECT, 0),
    MEMBER(on_raise, T_OBJECT, 0),
    MEMBER(on_step, T_OBJECT, 0),
    MEMBER(on_close, T_OBJECT, 0),
    MEMBER(describe_change, T_OBJECT, 0),
    MEMBER(claims, T_OBJECT, 0),
    MEMBER(lock, T_OBJECT, 0), /* only the twin uses it */
    MEMBER(last_thread, T_OBJECT, 0),
    MEMBER(plans, T_OBJECT, READONLY),
    MEMBER(changes, T_OBJECT, READONLY),
    MEMBER(last_values, T_OBJECT, READONLY),
    MEMBER(inspecting, T_BOOL, 0),
    MEMBER(has_backlog, T_BOOL, 0),
    MEMBER(is_ending, T_BOOL, READONLY),
    MEMBER(wake_step, T_LONGLONG, 0),
    MEMBER(primary, T_LONGLONG, 0),
    MEMBER(step, T_LONGLONG, READONLY),
    MEMBER(updates, T_LONGLONG, READONLY),
    MEMBER(previous, T_LONGLONG, READONLY),
    MEMBER(backward_passes, T_LONGLONG, READONLY),
    MEMBER(changes_found, T_LONGLONG, READONLY),
    MEMBER(used_gradients, T_PYSSIZET, READONLY),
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

static bool intern(PyObject **name, const char *text)
{
    return *name || (*name = PyUnicode_InternFromString(text));
}

static bool make_type(PyTypeObject **type, PyType_Spec *spec)
{
    return *type || (*type = (PyTypeObject *)PyType_FromSpec(spec));
}

/* A process may load the package under two names, which then share these names and types. */
static int execute(PyObject *module)
{
    static PyTypeObject *core_type;
    bool is_ready = intern(&names.f_back, "f_back") && intern(&names.f_lasti, "f_lasti") &&
                    intern(&names.params, "params") && intern(&names.lr, "lr") &&
                    intern(&names.local_tensor, "_local_tensor") &&
                    make_type(&thread_type, &thread_spec) && make_type(&site_type, &site_spec) &&
                    make_type(&call_type, &call_spec) && make_type(&plan_type, &plan_spec) &&
                    make_type(&core_type, &core_spec);
    find_frame_functions();
    return is_ready ? PyModule_AddType(module, core_type) : -1;
}

static PyModuleDef_Slot module_slots[] = {{Py_mod_exec, execute}, {0}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_core", .m_slots = module_slots};

PyMODINIT_FUNC PyInit__core(void)
{
    return PyModuleDef_Init(&definition);
}
