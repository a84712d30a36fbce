/* Sites and calls: finds a call's plan, and runs it around the patched function. */
#include "core.h"

static long flags_of(Call *call)
{
    return call->plan->flags;
}

/* Whether an open call covers a new one: it ignores nested calls, or this one came by `super()`. */
static bool is_covered(ThreadState *thread, Site *site, const void *receiver)
{
    for (Call *outer = thread->innermost; outer; outer = outer->outer)
        if (outer->site == site &&
            (flags_of(outer) & IGNORES_NESTED || (receiver && outer->receiver == receiver)))
            return true;
    return false;
}

/* Clears the current exception and returns it, with its traceback. */
PyObject *take_exception(void)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (error && traceback)
        PyException_SetTraceback(error, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return error ? error : Py_NewRef(Py_None);
}

/* Gives a failure to the site. Returns -1 only if the site raises it again, as the job's own. */
static int handle(Call *call, int status)
{
    if (status >= 0)
        return 0;
    PyObject *error = take_exception();
    status = discard(call_with(call->site->fail, error));
    Py_DECREF(error);
    return status;
}

static int run_actions(Call *call, Actions actions)
{
    for (Action *action = actions.items; action < actions.items + actions.count; action++)
        if (handle(call, action->run(call, action)) < 0)
            return -1;
    return 0;
}

static int plan_fits(Call *call, const Plan *plan)
{
    /* The key holds only the receiver's address, which a new object may have taken. */
    int fits = 1;
    if (plan->receiver != Py_None) {
        PyObject *receiver = PyObject_CallNoArgs(plan->receiver);
        fits = !receiver ? -1 : receiver != Py_None;
        Py_XDECREF(receiver);
    }
    for (Py_ssize_t i = 0; fits == 1 && i < plan->guard_count; i++)
        fits = guard_holds(call, &plan->guards[i]);
    return fits;
}

static int set_key(Call *call)
{
    Core *core = call->core;
    uint64_t depth = 0;
    for (Call *outer = call->thread->innermost; outer; outer = outer->outer)
        depth++;
    uint64_t state = depth << 2 | (core->backward_passes > 0) << 1 | (core->used_gradients > 0);
    uint64_t words[] = {(uintptr_t)call->site, (uintptr_t)call->receiver, call->thread->serial,
                        core->previous, state};
    call->key = 0;
    for (Py_ssize_t i = 0; i < LENGTH(words); i++)
        call->key = mix(call->key, words[i]);
    return hash_stack((PyObject *)call->frame, &call->key);
}

/* Returns the tuple of plans under the call's key, or None. */
static PyObject *cached_plans(Call *call)
{
    Core *core = call->core;
    Site *site = call->site;
    if (site->recent_plans && site->recent_key == call->key &&
        site->recent_generation == core->generation)
        return Py_NewRef(site->recent_plans);
    PyObject *key = PyLong_FromUnsignedLongLong(call->key);
    if (!key)
        return NULL;
    PyObject *plans = Py_XNewRef(PyDict_GetItem(core->plans, key));
    Py_DECREF(key);
    if (!plans || !PyTuple_CheckExact(plans)) {
        Py_XDECREF(plans);
        Py_RETURN_NONE;
    }
    site->recent_key = call->key;
    site->recent_generation = core->generation;
    replace(&site->recent_plans, Py_NewRef(plans));
    return plans;
}

/* Returns the call's compiled plan, or None if the call is to be ignored. */
static PyObject *find_plan(Call *call)
{
    if (set_key(call) < 0)
        return NULL;
    PyObject *plan = NULL,
             *plans = call->core->inspecting ? Py_NewRef(Py_None) : cached_plans(call);
    int fits = plans ? 0 : -1;
    for (Py_ssize_t i = 0; !fits && plans != Py_None && i < Py_SIZE(plans); i++) {
        plan = PyTuple_GetItem(plans, i);
        fits = Py_TYPE(plan) == plan_type ? plan_fits(call, (Plan *)plan) : 0;
    }
    plan = fits == 1 ? Py_NewRef(plan) : NULL;
    Py_XDECREF(plans);
    if (!fits && (plan = call_with(call->site->describe, (PyObject *)call)) && plan != Py_None)
        replace(&plan, compile_plan(call->core, plan));
    return plan;
}

static int begin(Call *call)
{
    Core *core = call->core;
    PyObject *found = find_plan(call);
    if (!found || found == Py_None)
        return handle(call, discard(found));
    Plan *plan = call->plan = (Plan *)found;
    call->updates_at_start = core->updates;
    if (run_actions(call, plan->before) < 0 ||
        (plan->row.data &&
         handle(call, write_row(core, call->thread, plan->row, NO_BYTES, true)) < 0))
        return -1;
    call->outer = call->thread->innermost;
    call->thread->innermost = (Call *)Py_NewRef((PyObject *)call);
    if (plan->flags & TRANSITION)
        core->previous = plan->stack;
    if (run_actions(call, plan->begun) < 0)
        return -1;
    call->is_counted = plan->flags & BACKWARD;
    core->backward_passes += call->is_counted;
    return 0;
}

static void uncount(Call *call)
{
    call->core->backward_passes -= call->is_counted;
    call->is_counted = false;
}

/* Takes the innermost call off the thread's list, and writes how it ended. */
static int pop(ThreadState *thread)
{
    Call *call = thread->innermost;
    Core *core = call->core;
    thread->innermost = call->outer;
    call->outer = NULL;
    uncount(call);
    int status = 0;
    if (call->plan->row.data) {
        bool returned =
            !call->error || PyErr_GivenExceptionMatches(call->error, PyExc_StopIteration);
        status = handle(call, returned ? write_row(core, thread, core->return_row, NO_BYTES, true)
                                       : discard(call_with(core->on_raise, call->error)));
    }
    Py_DECREF(call);
    return status;
}

static bool is_inside_step(ThreadState *thread)
{
    Call *outer = thread->innermost;
    while (outer && !(flags_of(outer) & STEP))
        outer = outer->outer;
    return outer;
}

static bool is_open(Call *call, ThreadState *thread)
{
    Call *open = thread->innermost;
    while (open && open != call)
        open = open->outer;
    return open;
}

static int close_call(Call *call)
{
    Core *core = call->core;
    ThreadState *thread = call->thread;
    Plan *plan = call->plan;
    while (thread->innermost != call && is_open(call, thread)) /* left open by an interrupt */
        if (pop(thread) < 0)
            return -1;
    uncount(call);
    if (!call->is_closing) {
        call->is_closing = true;
        if (run_actions(call, call->error ? plan->raised : plan->returned) < 0)
            return -1;
    }
    if (thread->innermost == call && pop(thread) < 0) /* a fork in an action empties the list */
        return -1;
    if (plan->flags & STEP && core->is_ending && !is_inside_step(thread) &&
        handle(call, end_step(call)) < 0)
        return -1;
    if (plan->row.data && (core->inspecting || plan->flags & INSPECTED))
        return handle(call, discard(call_with(core->on_close, (PyObject *)call)));
    return 0;
}

/* Runs `work` with the thread marked as being in the recorder. */
static int protected(int (*work)(Call *), Call *call, ThreadState *thread)
{
    thread->in_recorder = true;
    call->thread = thread;
    int status = work(call);
    if (call->is_isolated) {
        PyObject *type = NULL, *error = NULL, *traceback = NULL;
        if (status < 0)
            PyErr_Fetch(&type, &error, &traceback);
        if (discard(PyObject_Call(thread->restore, call->core->no_exception, NULL)) < 0 ||
            status < 0)
            PyErr_Restore(type, error, traceback);
        call->is_isolated = false;
    }
    call->thread = NULL;
    thread->in_recorder = false;
    if (status < 0 && PyErr_ExceptionMatches(PyExc_RecursionError)) {
        PyErr_Clear(); /* the job is at the recursion limit, and its own next call will raise */
        return 0;
    }
    return status;
}

static Call *new_call(Site *site, ThreadState *thread)
{
    Call *call = thread->spare;
    thread->spare = NULL;
    if (!call && !(call = (Call *)PyType_GenericAlloc(call_type, 0)))
        return NULL;
    call->site = (Site *)Py_NewRef((PyObject *)site);
    call->core = site->core;
    return call;
}

static void clear_call(Call *call)
{
    Py_CLEAR(call->args);
    Py_CLEAR(call->kwargs);
    Py_CLEAR(call->plan);
    Py_CLEAR(call->outer);
    Py_CLEAR(call->site);
    call->is_closing = call->is_counted = false;
}

/* Drops a reference to a call, and keeps the object for the next call if that was the last one. */
static void release(Call *call, ThreadState *thread)
{
    if (Py_REFCNT((PyObject *)call) == 1) {
        clear_call(call);
        if (!thread->spare) {
            thread->spare = call;
            return;
        }
    }
    Py_DECREF(call);
}

static PyObject *site_begin(Site *self, PyObject *const *given, Py_ssize_t count)
{
    if (count != 2 || !PyTuple_CheckExact(given[0]) ||
        (given[1] != Py_None && !PyDict_CheckExact(given[1]))) {
        type_error("begin() takes a tuple, and a dict or None");
        return NULL;
    }
    ThreadState *thread = current_thread(self->core);
    if (!thread)
        return NULL;
    const void *receiver =
        self->is_method && Py_SIZE(given[0]) ? PyTuple_GetItem(given[0], 0) : NULL;
    if (thread->in_recorder || is_covered(thread, self, receiver))
        Py_RETURN_NONE;
    Call *call = new_call(self, thread);
    if (!call)
        return NULL;
    call->args = Py_NewRef(given[0]);
    call->kwargs = given[1] == Py_None ? NULL : Py_NewRef(given[1]);
    call->receiver = receiver;
    call->frame = PyEval_GetFrame();
    int status = protected(begin, call, thread);
    if (status == 0 && call->plan)
        return (PyObject *)call;
    release(call, thread);
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

/* Closes the call that the calling frame began, if any. Returns its result, or None after an error.
 */
static PyObject *finish(Site *site, PyObject *result, PyObject *error)
{
    ThreadState *thread = current_thread(site->core);
    if (!thread)
        return NULL;
    const void *frame = PyEval_GetFrame();
    Call *call = thread->innermost;
    while (call && (call->site != site || call->frame != frame))
        call = call->outer;
    if (!call || thread->in_recorder)
        return Py_NewRef(result);
    Py_INCREF((PyObject *)call);
    replace(&call->result, Py_NewRef(result));
    call->error = Py_XNewRef(error);
    int status = protected(close_call, call, thread);
    result = status < 0 ? NULL : Py_NewRef(call->result ? call->result : Py_None);
    Py_CLEAR(call->result);
    Py_CLEAR(call->error);
    release(call, thread);
    return result;
}

static PyObject *site_end(Site *self, PyObject *result)
{
    return finish(self, result, NULL);
}

static PyObject *site_fail(Site *self, PyObject *error)
{
    return finish(self, Py_None, error);
}

static PyObject *call_key(Call *self, void *Py_UNUSED(unused))
{
    return PyLong_FromUnsignedLongLong(self->key);
}

static PyObject *call_kwargs(Call *self, void *Py_UNUSED(unused))
{
    if (!self->kwargs)
        self->kwargs = PyDict_New();
    return Py_XNewRef(self->kwargs);
}

static PyObject *call_event(Call *self, void *Py_UNUSED(unused))
{
    return Py_NewRef(self->plan ? self->plan->event : Py_None);
}

static PyObject *call_flags(Call *self, void *Py_UNUSED(unused))
{
    return PyLong_FromLong(self->plan ? self->plan->flags : 0);
}

static PyObject *call_read(Call *self, PyObject *source)
{
    Reader reader;
    PyObject *owner = PyType_GenericAlloc(plan_type, 0); /* of the compiled reader's memory */
    bool is_ready = owner && compile_reader((Plan *)owner, &reader, source) == 0;
    /* This is called from a callback, which has an isolation of its own. */
    ThreadState *thread = self->thread;
    self->thread = NULL;
    PyObject *value = is_ready ? read_value(self, &reader) : NULL;
    self->thread = thread;
    Py_XDECREF(owner);
    return value;
}

static void call_dealloc(Call *self)
{
    clear_call(self);
    Py_XDECREF(self->result);
    free_object((PyObject *)self);
}

static PyMethodDef call_methods[] = {
    {"read", (PyCFunction)call_read, METH_O, NULL},
    {0},
};

static PyMemberDef call_members[] = {
    {"args", T_OBJECT_EX, offsetof(Call, args), 0, NULL},
    {"result", T_OBJECT, offsetof(Call, result), 0, NULL},
    {"error", T_OBJECT, offsetof(Call, error), READONLY, NULL},
    {"site", T_OBJECT, offsetof(Call, site), READONLY, NULL},
    {0},
};

static PyGetSetDef call_properties[] = {
    {"event", (getter)call_event, NULL, NULL, NULL},
    {"key", (getter)call_key, NULL, NULL, NULL},
    {"kwargs", (getter)call_kwargs, NULL, NULL, NULL},
    {"flags", (getter)call_flags, NULL, NULL, NULL},
    {0},
};

static PyType_Slot call_slots[] = {
    {Py_tp_dealloc, call_dealloc},
    {Py_tp_methods, call_methods},
    {Py_tp_members, call_members},
    {Py_tp_getset, call_properties},
    {0},
};

PyType_Spec call_spec = {"_core.Call", sizeof(Call), 0,
                         Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, call_slots};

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
    Py_XDECREF(self->recent_plans);
    Py_XDECREF(self->describe);
    Py_XDECREF(self->fail);
    free_object((PyObject *)self);
}

static PyMethodDef site_methods[] = {
    {"begin", (PyCFunction)(void (*)(void))site_begin, METH_FASTCALL, NULL},
    {"end", (PyCFunction)site_end, METH_O, NULL},
    {"fail", (PyCFunction)site_fail, METH_O, NULL},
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
