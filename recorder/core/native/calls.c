/* Sites and calls: finds a call's plan, and runs it around the patched function. */
#include "core.h"

/* Returns an open call, borrowed, or NULL if there is no call at that depth. */
static Call *call_at(ThreadState *thread, Py_ssize_t depth)
{
    if (depth < 0 || depth >= PyList_Size(thread->calls))
        return NULL;
    PyObject *call = PyList_GetItem(thread->calls, depth);
    return Py_TYPE(call) == call_type ? (Call *)call : NULL;
}

static Call *innermost(ThreadState *thread)
{
    return call_at(thread, PyList_Size(thread->calls) - 1);
}

/* Whether an open call covers a new one: it ignores nested calls, or this one came by `super()`. */
static bool is_covered(ThreadState *thread, Site *site, const void *receiver)
{
    Call *outer;
    for (Py_ssize_t depth = 0; (outer = call_at(thread, depth)); depth++)
        if (outer->site == site &&
            (outer->flags & IGNORES_NESTED || (receiver && outer->receiver == receiver)))
            return true;
    return false;
}

/* Gives a failure to the site. Returns -1 only if the site raises it again, as the job's own. */
static int handle(Call *call, int status)
{
    if (status >= 0)
        return 0;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (error && traceback)
        PyException_SetTraceback(error, traceback);
    status = discard(call_with(call->site->fail, error));
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
    return status;
}

static int run_actions(Call *call, int field)
{
    PyObject *actions = PyTuple_GetItem(call->plan, field);
    Py_ssize_t count = PyTuple_Size(actions);
    for (Py_ssize_t i = 0; i < count; i++)
        if (handle(call, run_action(call, PyTuple_GetItem(actions, i))) < 0)
            return -1;
    return handle(call, count < 0 ? -1 : 0);
}

static bool is_plan(PyObject *plan)
{
    return PyTuple_Check(plan) && PyTuple_Size(plan) == PLAN_LENGTH;
}

/* Returns 1 if the guard holds. A reader that raises an Exception only fails the guard. */
static int guard_holds(Call *call, PyObject *guard)
{
    PyObject *expected = PyTuple_GetItem(guard, 1);
    PyObject *value = expected ? read_value(call, PyTuple_GetItem(guard, 0)) : NULL;
    int holds = value ? 0 : -1;
    if (value && Py_TYPE(value) == Py_TYPE(expected))
        holds = PyObject_RichCompareBool(value, expected, Py_EQ);
    Py_XDECREF(value);
    if (holds < 0 && PyErr_ExceptionMatches(PyExc_Exception)) {
        PyErr_Clear();
        return 0;
    }
    return holds;
}

static int plan_fits(Call *call, PyObject *plan)
{
    /* The key holds only the receiver's address, which a new object may have taken. */
    PyObject *receiver = PyTuple_GetItem(plan, PLAN_RECEIVER);
    if (receiver != Py_None) {
        receiver = PyObject_CallNoArgs(receiver);
        bool is_dead = receiver == Py_None;
        if (discard(receiver) < 0)
            return -1;
        if (is_dead)
            return 0;
    }
    PyObject *guards = PyTuple_GetItem(plan, PLAN_GUARDS);
    Py_ssize_t count = PyTuple_Size(guards);
    int fits = count < 0 ? -1 : 1;
    for (Py_ssize_t i = 0; fits == 1 && i < count; i++)
        fits = guard_holds(call, PyTuple_GetItem(guards, i));
    return fits;
}

/* Returns the call's plan, or None if it is to be ignored. */
static PyObject *find_plan(Call *call, ThreadState *thread)
{
    Core *core = call->site->core;
    uint64_t context[] = {(uintptr_t)call->site,      (uintptr_t)call->receiver,
                          thread->serial,             PyList_Size(thread->calls),
                          core->backward_passes > 0,  core->previous};
    replace(&call->key, stack_key(context, sizeof context / sizeof *context));
    if (!call->key)
        return NULL;
    PyObject *plans = core->inspecting ? NULL : Py_XNewRef(PyDict_GetItem(core->plans, call->key));
    PyObject *plan = NULL;
    int fits = 0;
    for (Py_ssize_t i = 0; plans && PyTuple_Check(plans) && !fits && i < PyTuple_Size(plans); i++)
        fits = is_plan(plan = PyTuple_GetItem(plans, i)) ? plan_fits(call, plan) : 0;
    plan = fits == 1 ? Py_NewRef(plan) : NULL;
    Py_XDECREF(plans);
    return fits ? plan : call_with(call->site->describe, (PyObject *)call);
}

static int begin(Call *call, ThreadState *thread)
{
    Core *core = call->site->core;
    PyObject *plan = find_plan(call, thread);
    if (!plan || !is_plan(plan))
        return handle(call, discard(plan));
    replace(&call->plan, plan);
    PyObject *row = PyTuple_GetItem(plan, PLAN_ROW);
    call->has_row = row != Py_None;
    call->updates_at_start = core->updates;
    if ((call->flags = PyLong_AsLong(PyTuple_GetItem(plan, PLAN_FLAGS))) < 0)
        return handle(call, -1);

    if (run_actions(call, PLAN_BEFORE) < 0 ||
        (call->has_row && handle(call, write_row(core, row, true)) < 0))
        return -1;
    if (PyList_Append(thread->calls, (PyObject *)call) < 0)
        return handle(call, -1);
    if (call->flags & TRANSITION) {
        PyObject *stack = PyTuple_GetItem(PyTuple_GetItem(plan, PLAN_EVENT), 0);
        if (!stack || (core->previous = PyLong_AsLongLong(stack)) < 0)
            return handle(call, -1);
    }
    if (run_actions(call, PLAN_BEGUN) < 0)
        return -1;
    if (call->flags & BACKWARD) {
        call->is_counted = true;
        core->backward_passes++;
    }
    return 0;
}

static void uncount(Call *call)
{
    call->site->core->backward_passes -= call->is_counted;
    call->is_counted = false;
}

/* Takes the innermost call off the thread's list, and writes how it ended. */
static int pop(Call *call, ThreadState *thread)
{
    Core *core = call->site->core;
    Py_INCREF((PyObject *)call);
    uncount(call);
    int status = PySequence_DelItem(thread->calls, -1);
    if (status == 0 && call->has_row) {
        bool returned = !call->error || PyErr_GivenExceptionMatches(call->error, PyExc_StopIteration);
        status = returned ? write_row(core, core->return_row, true)
                          : discard(call_with(core->on_raise, call->error));
    }
    status = handle(call, status);
    Py_DECREF(call);
    return status;
}

static bool is_inside_step(ThreadState *thread)
{
    Call *outer;
    for (Py_ssize_t depth = 0; (outer = call_at(thread, depth)); depth++)
        if (outer->flags & STEP)
            return true;
    return false;
}

static int close_call(Call *call, ThreadState *thread)
{
    Core *core = call->site->core;
    Call *inner;
    while ((inner = innermost(thread)) && inner != call) /* left open by an interrupt */
        if (pop(inner, thread) < 0)
            return -1;
    uncount(call);
    if (!call->is_closing) {
        call->is_closing = true;
        if (run_actions(call, call->error ? PLAN_RAISED : PLAN_RETURNED) < 0)
            return -1;
    }
    if (pop(call, thread) < 0)
        return -1;
    if (call->flags & STEP && core->is_ending && !is_inside_step(thread) &&
        handle(call, end_step(core)) < 0)
        return -1;
    if (call->has_row && (core->inspecting || call->flags & INSPECTED))
        return handle(call, discard(call_with(core->on_close, (PyObject *)call)));
    return 0;
}

/* Leaves a context manager, and keeps any exception that is already set. */
static void leave(PyObject *exit)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    discard(PyObject_CallFunctionObjArgs(exit, Py_None, Py_None, Py_None, NULL));
    PyErr_Restore(type, error, traceback);
}

/* Runs `work` under the lock and the isolation, unless the thread is already in the recorder. */
static int protected(int (*work)(Call *, ThreadState *), Call *call, ThreadState *thread)
{
    if (thread->in_recorder)
        return 0;
    Core *core = call->site->core;
    PyObject *unlock = Py_NewRef(core->lock.exit), *restore = Py_NewRef(core->isolation.exit);
    thread->in_recorder = true;
    int status = discard(PyObject_CallNoArgs(core->lock.enter));
    if (status == 0) {
        if ((status = discard(PyObject_CallNoArgs(core->isolation.enter))) == 0) {
            status = work(call, thread);
            leave(restore);
        }
        leave(unlock);
    }
    thread->in_recorder = false;
    Py_DECREF(unlock);
    Py_DECREF(restore);
    if (status < 0 && PyErr_ExceptionMatches(PyExc_RecursionError)) {
        PyErr_Clear(); /* the job is at the recursion limit, and its own next call will raise */
        return 0;
    }
    return status;
}

static int finish(Call *call)
{
    if (!call->plan)
        return 0;
    ThreadState *thread = current_thread(call->site->core);
    int is_open = thread ? PySequence_Contains(thread->calls, (PyObject *)call) : -1;
    return is_open > 0 ? protected(close_call, call, thread) : is_open;
}

static PyObject *call_begin(Call *self, PyObject *Py_UNUSED(unused))
{
    ThreadState *thread = current_thread(self->site->core);
    if (!thread)
        return NULL;
    bool is_new = !self->plan && !is_covered(thread, self->site, self->receiver);
    return is_new && protected(begin, self, thread) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *call_end(Call *self, PyObject *result)
{
    replace(&self->result, Py_NewRef(result));
    result = finish(self) < 0 ? NULL : Py_NewRef(self->result ? self->result : Py_None);
    Py_CLEAR(self->result);
    return result;
}

static PyObject *call_fail(Call *self, PyObject *error)
{
    replace(&self->error, Py_NewRef(error));
    int status = finish(self);
    Py_CLEAR(self->error); /* its traceback leads back to this call */
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *call_event(Call *self, void *Py_UNUSED(unused))
{
    return Py_NewRef(self->plan ? PyTuple_GetItem(self->plan, PLAN_EVENT) : Py_None);
}

/* A call in a saved traceback's frame can be part of a cycle, through its arguments. */
static int call_traverse(Call *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->args);
    Py_VISIT(self->kwargs);
    Py_VISIT(self->plan);
    return 0;
}

static void call_dealloc(Call *self)
{
    PyObject_GC_UnTrack(self);
    PyObject *fields[] = {(PyObject *)self->site, self->args,   self->kwargs, self->key,
                          self->plan,             self->result, self->error};
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        Py_XDECREF(fields[i]);
    free_object((PyObject *)self);
}

static PyMethodDef call_methods[] = {
    {"begin", (PyCFunction)call_begin, METH_NOARGS, NULL},
    {"end", (PyCFunction)call_end, METH_O, NULL},
    {"fail", (PyCFunction)call_fail, METH_O, NULL},
    {"read", (PyCFunction)read_value, METH_O, NULL},
    {0},
};

static PyMemberDef call_members[] = {
    {"args", T_OBJECT_EX, offsetof(Call, args), 0, NULL},
    {"kwargs", T_OBJECT_EX, offsetof(Call, kwargs), 0, NULL},
    {"result", T_OBJECT, offsetof(Call, result), 0, NULL},
    {"error", T_OBJECT, offsetof(Call, error), READONLY, NULL},
    {"key", T_OBJECT, offsetof(Call, key), READONLY, NULL},
    {"plan", T_OBJECT, offsetof(Call, plan), READONLY, NULL},
    {"site", T_OBJECT, offsetof(Call, site), READONLY, NULL},
    {0},
};

static PyGetSetDef call_properties[] = {{"event", (getter)call_event, NULL, NULL, NULL}, {0}};

static PyType_Slot call_slots[] = {
    {Py_tp_dealloc, call_dealloc}, {Py_tp_traverse, call_traverse}, {Py_tp_methods, call_methods},
    {Py_tp_members, call_members}, {Py_tp_getset, call_properties}, {0},
};

PyType_Spec call_spec = {
    "_core.Call", sizeof(Call), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION, call_slots};

static PyObject *site_call(Site *self, PyObject *const *given, Py_ssize_t count)
{
    if (count != 2 || !PyTuple_Check(given[0]) || !PyDict_Check(given[1])) {
        PyErr_SetString(PyExc_TypeError, "call() takes a tuple and a dict");
        return NULL;
    }
    Call *call = (Call *)PyType_GenericAlloc(call_type, 0);
    if (call) {
        call->site = (Site *)Py_NewRef((PyObject *)self);
        call->args = Py_NewRef(given[0]);
        call->kwargs = Py_NewRef(given[1]);
        if (self->is_method && PyTuple_Size(call->args))
            call->receiver = PyTuple_GetItem(call->args, 0);
    }
    return (PyObject *)call;
}

static PyObject *site_reduce(Site *Py_UNUSED(self), PyObject *Py_UNUSED(unused))
{
    return Py_BuildValue("O()", Py_TYPE(Py_None));
}

static PyObject *site_is_ignoring(Site *self, void *Py_UNUSED(unused))
{
    ThreadState *thread = current_thread(self->core);
    return thread ? PyBool_FromLong(is_covered(thread, self, NULL)) : NULL;
}

static void site_dealloc(Site *self)
{
    Py_XDECREF((PyObject *)self->core);
    Py_XDECREF(self->describe);
    Py_XDECREF(self->fail);
    free_object((PyObject *)self);
}

static PyMethodDef site_methods[] = {
    {"call", (PyCFunction)(void (*)(void))site_call, METH_FASTCALL, NULL},
    {"__reduce__", (PyCFunction)site_reduce, METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef site_properties[] = {
    {"is_ignoring", (getter)site_is_ignoring, NULL, NULL, NULL},
    {0},
};

static PyType_Slot site_slots[] = {
    {Py_tp_dealloc, site_dealloc},
    {Py_tp_methods, site_methods},
    {Py_tp_getset, site_properties},
    {0},
};

PyType_Spec site_spec = {"_core.Site", sizeof(Site), 0,
                         Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, site_slots};
