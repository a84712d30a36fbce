/* Compiles and runs readers, and checks guards. */
#include "core.h"

static bool is_builtin(PyObject *function, const char *name)
{
    return PyCFunction_Check(function) &&
           function == PyDict_GetItemString(PyEval_GetBuiltins(), name);
}

static ReaderStep compile_step(PyObject *source)
{
    ReaderStep step = {FUNCTION, source, 0};
    if (PyUnicode_CheckExact(source))
        step.kind = ATTRIBUTE;
    else if (PyLong_CheckExact(source))
        step = (ReaderStep){ITEM, source, PyLong_AsSsize_t(source)};
    else if (source == (PyObject *)&PyType_Type)
        step.kind = TYPE;
    else if (source == (PyObject *)&PyBool_Type)
        step.kind = TRUTH;
    else if (is_builtin(source, "callable"))
        step.kind = CALLABLE;
    else if (PyCFunction_Check(source) && PyCFunction_GetFunction(source) == core_addresses)
        step.kind = ADDRESSES;
    return step;
}

int compile_reader(Plan *plan, Reader *reader, PyObject *source)
{
    PyObject *steps;
    if (!PyArg_ParseTuple(source, "nUO!", &reader->position, &reader->name, &PyTuple_Type, &steps))
        return -1;
    reader->step_count = PyTuple_Size(steps);
    if (reader->position < (reader->step_count ? NO_ARGUMENT : 0))
        return type_error("a reader must start from an argument or a function");
    if (!(reader->steps = allocate(plan, reader->step_count, sizeof *reader->steps)))
        return -1;
    for (Py_ssize_t i = 0; i < reader->step_count; i++)
        reader->steps[i] = compile_step(PyTuple_GetItem(steps, i));
    return PyErr_Occurred() ? -1 : 0;
}

static int make_isolation(Core *core, ThreadState *thread)
{
    if (!core->tensors.source)
        return type_error("the core has no access to tensors");
    PyObject *manager = PyObject_CallNoArgs(core->tensors.no_overrides);
    replace(&thread->restore, manager ? PyObject_GetAttrString(manager, "__exit__") : NULL);
    thread->isolate = thread->restore ? PyObject_GetAttrString(manager, "__enter__") : NULL;
    Py_XDECREF(manager);
    return thread->isolate ? 0 : -1;
}

/* Turns off `__torch_function__`, before a tensor is touched. `protected` turns it on again. */
int isolate(Call *call)
{
    ThreadState *thread = call->thread;
    if (call->is_isolated || !thread)
        return 0;
    if (!thread->isolate && make_isolation(call->core, thread) < 0)
        return -1;
    call->is_isolated = discard(PyObject_CallNoArgs(thread->isolate)) == 0;
    return call->is_isolated ? 0 : -1;
}

static PyObject *argument(Call *call, const Reader *reader)
{
    if (!call->args || !PyTuple_Check(call->args)) {
        type_error("a call's arguments must be a tuple");
        return NULL;
    }
    if (reader->position < PyTuple_Size(call->args))
        return Py_XNewRef(PyTuple_GetItem(call->args, reader->position));
    PyObject *value = call->kwargs ? PyDict_GetItem(call->kwargs, reader->name) : NULL;
    return Py_NewRef(value ? value : Py_None);
}

/* Applies a step to a value, which is NULL for the first step of a reader with no argument. */
static PyObject *apply(Call *call, const ReaderStep *step, PyObject *value)
{
    if (!value)
        return PyObject_CallNoArgs(step->operand);
    PyTypeObject *tensor_type = call->core->tensors.type;
    bool runs_torch = step->kind == FUNCTION ||
                      (step->kind != TYPE && tensor_type && PyObject_TypeCheck(value, tensor_type));
    if (runs_torch && isolate(call) < 0)
        return NULL;
    switch (step->kind) {
    case ATTRIBUTE:
        return PyObject_GetAttr(value, step->operand);
    case ITEM:
        return PySequence_GetItem(value, step->index);
    case TYPE:
        return Py_NewRef((PyObject *)Py_TYPE(value));
    case TRUTH: {
        int truth = PyObject_IsTrue(value);
        return truth < 0 ? NULL : PyBool_FromLong(truth);
    }
    case CALLABLE:
        return PyBool_FromLong(PyCallable_Check(value));
    default:
        return call_with(step->operand, value);
    }
}

static PyObject *read_steps(Call *call, const Reader *reader, Py_ssize_t count)
{
    Py_ssize_t next = 0;
    PyObject *value = reader->position == NO_ARGUMENT ? apply(call, &reader->steps[next++], NULL)
                                                      : argument(call, reader);
    while (value && next < count)
        replace(&value, apply(call, &reader->steps[next++], value));
    return value;
}

PyObject *read_value(Call *call, const Reader *reader)
{
    return read_steps(call, reader, reader->step_count);
}

/* Clears a reader's exception, unless it is the job's own. That can happen in a property. */
static int forgive(Core *core)
{
    PyObject *error = take_exception(), *traceback = NULL;
    if (PyExceptionInstance_Check(error))
        traceback = PyException_GetTraceback(error);
    /* One that passed through no Python code is the reader's. */
    PyObject *answer = traceback ? call_with(core->is_the_jobs, error) : Py_NewRef(Py_False);
    bool is_the_jobs = answer == Py_True;
    int status = discard(answer);
    if (is_the_jobs)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(traceback);
    Py_DECREF(error);
    return is_the_jobs ? -1 : status;
}

PyObject *try_read(Call *call, const Reader *reader)
{
    PyObject *value = read_value(call, reader);
    return value || forgive(call->core) < 0 ? value : Py_NewRef(Py_None);
}

/* Returns 1 if the guard holds. A reader that raises only fails the guard. */
int guard_holds(Call *call, const Guard *guard)
{
    const Reader *reader = &guard->reader;
    Py_ssize_t count = reader->step_count;
    /* Addresses are compared where they are, without making a copy of them. */
    bool ends_in_addresses = count > (reader->position == NO_ARGUMENT) &&
                             reader->steps[count - 1].kind == ADDRESSES &&
                             PyBytes_Check(guard->expected);
    PyObject *value = read_steps(call, reader, count - ends_in_addresses);
    int holds = !value                     ? -1
                : ends_in_addresses        ? has_addresses(value, guard->expected)
                : value == guard->expected ? 1
                : Py_TYPE(value) == Py_TYPE(guard->expected)
                    ? PyObject_RichCompareBool(value, guard->expected, Py_EQ)
                    : 0;
    Py_XDECREF(value);
    return holds < 0 ? forgive(call->core) : holds;
}
