/* Runs the readers and actions of plans.py. */
#include "core.h"

#include <math.h>

static PyObject *argument(Call *call, Py_ssize_t position, PyObject *name)
{
    if (!PyTuple_Check(call->args) || !PyDict_Check(call->kwargs)) {
        PyErr_SetString(PyExc_TypeError, "a call's arguments must be a tuple and a dict");
        return NULL;
    }
    if (position < PyTuple_Size(call->args))
        return Py_XNewRef(PyTuple_GetItem(call->args, position));
    PyObject *value = PyDict_GetItem(call->kwargs, name);
    return Py_NewRef(value ? value : Py_None);
}

PyObject *read_value(Call *call, PyObject *reader)
{
    PyObject *functions = PyTuple_GetItem(reader, 2);
    Py_ssize_t count = functions ? PyTuple_Size(functions) : -1, next = 0;
    if (count < 0)
        return NULL;
    Py_ssize_t position = PyLong_AsSsize_t(PyTuple_GetItem(reader, 0));
    PyObject *value;
    if (position == NO_ARGUMENT) {
        PyObject *first = PyErr_Occurred() ? NULL : PyTuple_GetItem(functions, next++);
        value = first ? PyObject_CallNoArgs(first) : NULL;
    } else {
        value = argument(call, position, PyTuple_GetItem(reader, 1));
    }
    while (value && next < count)
        replace(&value, call_with(PyTuple_GetItem(functions, next++), value));
    return value;
}

PyObject *try_read(Call *call, PyObject *reader)
{
    PyObject *value = read_value(call, reader);
    if (value || !PyErr_ExceptionMatches(PyExc_Exception))
        return value;
    PyErr_Clear();
    Py_RETURN_NONE;
}

static bool has_attribute(PyObject *object, PyObject *name, PyObject *expected)
{
    PyObject *value = PyObject_GetAttr(object, name);
    Py_XDECREF(value);
    return value && value == expected;
}

/* Returns an integer attribute or a method's integer result, or -1. */
static long long integer(PyObject *value)
{
    long long number = value ? PyLong_AsLongLong(value) : -1;
    Py_XDECREF(value);
    return number;
}

/* Reads a float32 scalar on the CPU from memory. Returns NaN for any other tensor. */
static double host_float(Core *core, PyObject *tensor)
{
    long long address = 0;
    if ((PyObject *)Py_TYPE(tensor) == PyTuple_GetItem(core->tensors, TENSOR_TYPE) &&
        has_attribute(tensor, names.dtype, PyTuple_GetItem(core->tensors, TENSOR_FLOAT32)) &&
        has_attribute(tensor, names.is_cpu, Py_True) &&
        integer(PyObject_GetAttr(tensor, names.ndim)) == 0 &&
        integer(PyObject_CallMethodObjArgs(tensor, names.storage_offset, NULL)) == 0)
        address = integer(PyObject_CallMethodObjArgs(tensor, names.data_ptr, NULL));
    PyErr_Clear(); /* a transform's wrapper or a sparse tensor has no address */
    if (address <= 0) /* 0 if its storage was freed */
        return NAN;
    float value;
    memcpy(&value, (void *)(uintptr_t)address, sizeof value);
    return value;
}

static int read_scalar(Call *call, PyObject *action)
{
    PyObject *reader, *fields, *fallback;
    if (!PyArg_UnpackTuple(action, "ReadScalar", 3, 3, &reader, &fields, &fallback))
        return -1;
    PyObject *value = read_value(call, reader);
    if (!value)
        return -1;
    int status;
    double number = host_float(call->site->core, value);
    if (isfinite(number)) {
        replace(&value, PyFloat_FromDouble(number));
        status = value ? write_value(call->site->core, fields, value) : -1;
    } else {
        status = discard(call_with(fallback, value));
    }
    Py_XDECREF(value);
    return status;
}

static PyObject *rates_of(PyObject *param_groups, PyObject *convert)
{
    PyObject *groups = param_groups == Py_None ? PyTuple_New(0) : PySequence_Tuple(param_groups);
    PyObject *rates = groups ? PyTuple_New(PyTuple_Size(groups)) : NULL;
    for (Py_ssize_t i = 0; rates && i < PyTuple_Size(groups); i++) {
        PyObject *group = PyTuple_GetItem(groups, i);
        PyObject *rate = PyDict_Check(group) ? PyDict_GetItem(group, names.lr) : NULL;
        rate = Py_NewRef(rate ? rate : Py_None);
        if (!PyFloat_CheckExact(rate))
            replace(&rate, call_with(convert, rate));
        if (!rate || PyTuple_SetItem(rates, i, rate) < 0)
            Py_CLEAR(rates);
    }
    Py_XDECREF(groups);
    return rates;
}

static int write_new_value(Core *core, PyObject *fields, PyObject *value)
{
    PyObject *last = Py_XNewRef(PyDict_GetItem(core->last_values, fields));
    int is_same = last ? PyObject_RichCompareBool(value, last, Py_EQ) : 0;
    Py_XDECREF(last);
    if (is_same)
        return is_same < 0 ? -1 : 0;
    return PyDict_SetItem(core->last_values, fields, value) < 0 ? -1
                                                                : write_value(core, fields, value);
}

static int read_rates(Call *call, PyObject *action)
{
    PyObject *reader, *fields, *convert;
    if (!PyArg_UnpackTuple(action, "ReadRates", 3, 3, &reader, &fields, &convert))
        return -1;
    PyObject *rates = try_read(call, reader);
    if (rates)
        replace(&rates, rates_of(rates, convert));
    int status = rates ? write_new_value(call->site->core, fields, rates) : -1;
    Py_XDECREF(rates);
    return status;
}

static int write_if_changed(Call *call, PyObject *action)
{
    PyObject *fields, *value;
    if (!PyArg_UnpackTuple(action, "WriteIfChanged", 2, 2, &fields, &value))
        return -1;
    return write_new_value(call->site->core, fields, value);
}

static int mark_sequence(Call *call, PyObject *action)
{
    Core *core = call->site->core;
    PyObject *append, *stack, *next_sequence = PyTuple_GetItem(core->tensors, TENSOR_NEXT_SEQUENCE);
    if (!next_sequence || !PyArg_UnpackTuple(action, "MarkSequence", 2, 2, &append, &stack))
        return -1;
    PyObject *mark = Py_BuildValue("NOL", PyObject_CallNoArgs(next_sequence), stack, core->step);
    int status = mark ? discard(call_with(append, mark)) : -1;
    Py_XDECREF(mark);
    return status;
}

static int count_update(Call *call, PyObject *action)
{
    Core *core = call->site->core;
    long long optimizer, handover;
    int unless_nested;
    if (!PyArg_ParseTuple(action, "LLp", &optimizer, &handover, &unless_nested))
        return -1;
    if (unless_nested && core->updates != call->updates_at_start)
        return 0;
    core->updates++;
    if (optimizer != core->primary) {
        PyObject *key = PyTuple_GetItem(action, 0);
        PyObject *earlier = PyDict_GetItem(core->updates_since_primary, key);
        long long count = (earlier ? PyLong_AsLongLong(earlier) : 0) + 1;
        if (count < handover) {
            PyObject *number = PyLong_FromLongLong(count);
            int status = number ? PyDict_SetItem(core->updates_since_primary, key, number) : -1;
            Py_XDECREF(number);
            return status;
        }
    }
    core->primary = optimizer;
    core->is_ending = true;
    PyDict_Clear(core->updates_since_primary);
    return 0;
}

static int if_step_is_long(Call *call, PyObject *action)
{
    Core *core = call->site->core;
    long long ticks;
    PyObject *callback;
    if (!PyArg_ParseTuple(action, "LO", &ticks, &callback))
        return -1;
    if (core->tick - core->step_tick < ticks)
        return 0;
    core->step_tick = core->tick;
    return discard(call_with(callback, (PyObject *)call));
}

/* In the order of NATIVE_ACTIONS. */
static int (*const runners[])(Call *, PyObject *) = {
    scan_gradients, mark_used, read_scalar, read_rates, write_if_changed,
    mark_sequence, count_update, if_step_is_long,
};

int run_action(Call *call, PyObject *action)
{
    PyObject *types = call->site->core->action_types;
    Py_ssize_t count = Py_MIN(PyTuple_Size(types), (Py_ssize_t)(sizeof runners / sizeof *runners));
    for (Py_ssize_t i = 0; i < count; i++)
        if ((PyObject *)Py_TYPE(action) == PyTuple_GetItem(types, i))
            return runners[i](call, action);
    return discard(call_with(action, (PyObject *)call));
}

int end_step(Core *core)
{
    core->is_ending = false;
    PyObject *step = PyLong_FromLongLong(++core->step);
    int status = step ? write_value(core, core->step_end_fields, step) : -1;
    core->step_tick = core->tick;
    bool is_due = core->inspecting || core->step >= core->wake_step || core->tick >= core->wake_tick;
    if (status == 0 && is_due) {
        core->wake_tick = core->tick + core->wake_ticks;
        status = discard(call_with(core->on_step, step));
    }
    Py_XDECREF(step);
    return status;
}
