/* Runs the actions of plans.py, except those on gradients. */
#include "core.h"

#include <math.h>

/* msgpack starts an array of up to 15 items with this byte plus their number. */
enum { SHORT_ARRAY = 0x90, MAX_SHORT_ARRAY = 15 };

int call_function(Call *call, Action *action)
{
    return discard(call_with(action->callback, (PyObject *)call));
}

/* These two consume a value, which may be NULL after a failure. */

static bool is(PyObject *value, PyObject *expected)
{
    Py_XDECREF(value);
    return value && value == expected;
}

static long long integer(PyObject *value)
{
    long long number = value ? PyLong_AsLongLong(value) : -1;
    Py_XDECREF(value);
    return number;
}

/* Reads a float32 scalar on the CPU from memory. Returns NaN for any other tensor. */
static double host_float(const Tensors *tensors, PyObject *tensor)
{
    long long address = 0;
    if (Py_TYPE(tensor) == tensors->type && is(get(tensors->dtype, tensor), tensors->float32) &&
        is(get(tensors->is_cpu, tensor), Py_True) && integer(get(tensors->ndim, tensor)) == 0 &&
        integer(call_with(tensors->storage_offset, tensor)) == 0)
        address = integer(call_with(tensors->data_ptr, tensor));
    if (address <= 0) { /* its storage was freed, or it is sparse or a transform's wrapper */
        PyErr_Clear();
        return NAN;
    }
    float value;
    memcpy(&value, (void *)(uintptr_t)address, sizeof value);
    return value;
}

static bool admits(Band *band, double value)
{
    if (!(value <= band->limit))
        return false;
    band->deviation += (fabs(value - band->mean) - band->deviation) * band->rate;
    band->mean += (value - band->mean) * band->rate;
    band->limit = band->mean + band->width * band->deviation;
    return true;
}

int read_scalar(Call *call, Action *action)
{
    PyObject *tensor = isolate(call) < 0 ? NULL : read_value(call, &action->reader);
    if (!tensor)
        return -1;
    char buffer[9];
    double value = host_float(&call->core->tensors, tensor);
    bool is_usual = isfinite(value) && (!action->band || admits(action->band, value));
    int status = is_usual ? write_row(call->core, call->thread, action->row_start,
                                      encode_float32(buffer, (float)value), false)
                          : discard(call_with(action->callback, tensor));
    Py_DECREF(tensor);
    return status;
}

/* Encodes a short tuple of floats, as learning rates are. Returns no bytes for any other value. */
static Bytes encode_floats(char buffer[1 + 9 * MAX_SHORT_ARRAY], PyObject *value)
{
    if (!PyTuple_CheckExact(value) || Py_SIZE(value) > MAX_SHORT_ARRAY)
        return NO_BYTES;
    buffer[0] = (char)(SHORT_ARRAY + Py_SIZE(value));
    for (Py_ssize_t i = 0; i < Py_SIZE(value); i++) {
        PyObject *item = PyTuple_GetItem(value, i);
        if (!PyFloat_CheckExact(item))
            return NO_BYTES;
        encode_float(buffer + 1 + 9 * i, PyFloat_AsDouble(item));
    }
    return (Bytes){buffer, 1 + 9 * Py_SIZE(value)};
}

static int write_new_value(Call *call, Action *action, PyObject *value)
{
    Core *core = call->core;
    PyObject *last = Py_XNewRef(PyDict_GetItem(core->last_values, action->fields));
    int is_same = last ? PyObject_RichCompareBool(value, last, Py_EQ) : 0;
    Py_XDECREF(last);
    if (is_same || PyDict_SetItem(core->last_values, action->fields, value) < 0)
        return is_same > 0 ? 0 : -1;

    char buffer[1 + 9 * MAX_SHORT_ARRAY];
    Bytes encoded = encode_floats(buffer, value);
    PyObject *packed = encoded.size ? Py_NewRef(Py_None) : call_with(core->pack, value);
    if (packed && !encoded.size)
        encoded = bytes_of(packed);
    int status = packed && encoded.data
                     ? write_row(core, call->thread, action->row_start, encoded, false)
                     : -1;
    Py_XDECREF(packed);
    return status;
}

int write_if_changed(Call *call, Action *action)
{
    return write_new_value(call, action, action->value);
}

static PyObject *rates_of(PyObject *groups, PyObject *convert)
{
    Py_ssize_t count = groups == Py_None ? 0 : PySequence_Size(groups);
    PyObject *rates = count < 0 ? NULL : PyTuple_New(count);
    for (Py_ssize_t i = 0; rates && i < count; i++) {
        PyObject *group = PySequence_GetItem(groups, i), *rate = NULL;
        if (group) {
            rate = PyDict_GetItem(group, names.lr);
            rate = Py_NewRef(rate ? rate : Py_None);
            Py_DECREF(group);
        }
        if (rate && !PyFloat_CheckExact(rate))
            replace(&rate, call_with(convert, rate));
        if (!rate || PyTuple_SetItem(rates, i, rate) < 0)
            Py_CLEAR(rates);
    }
    return rates;
}

int read_rates(Call *call, Action *action)
{
    PyObject *rates = try_read(call, &action->reader);
    if (rates)
        replace(&rates, rates_of(rates, action->callback));
    int status = rates ? write_new_value(call, action, rates) : -1;
    Py_XDECREF(rates);
    return status;
}

int mark_sequence(Call *call, Action *action)
{
    Core *core = call->core;
    if (!core->tensors.source)
        return type_error("the core has no access to tensors");
    long long sequence = integer(PyObject_CallNoArgs(core->tensors.next_sequence));
    if (sequence < 0)
        return PyErr_Occurred() ? -1 : 0;
    /* The first word counts the marks, which follow it in a ring. */
    int64_t *mark = action->marks + 1 + 3 * ((uint64_t)action->marks[0]++ % action->limit);
    mark[0] = sequence;
    mark[1] = action->number;
    mark[2] = core->step;
    return 0;
}

int count_update(Call *call, Action *action)
{
    Core *core = call->core;
    if (action->unless_nested && core->updates != call->updates_at_start)
        return 0;
    core->updates++;
    if (action->number != core->primary) {
        PyObject *earlier = PyDict_GetItem(core->updates_since_primary, action->value);
        long long count = (earlier ? PyLong_AsLongLong(earlier) : 0) + 1;
        if (count < action->limit) {
            PyObject *number = PyLong_FromLongLong(count);
            int status =
                number ? PyDict_SetItem(core->updates_since_primary, action->value, number) : -1;
            Py_XDECREF(number);
            return status;
        }
    }
    core->primary = action->number;
    core->is_ending = true;
    PyDict_Clear(core->updates_since_primary);
    return 0;
}

int if_step_is_long(Call *call, Action *action)
{
    Core *core = call->core;
    if (core->tick - core->step_tick < action->limit)
        return 0;
    core->step_tick = core->tick;
    return call_function(call, action);
}

int evaluate(Call *call, Action *action)
{
    return discard(try_read(call, &action->reader));
}

int end_step(Call *call)
{
    Core *core = call->core;
    char buffer[9];
    core->is_ending = false;
    Bytes encoded = encode_integer(buffer, ++core->step);
    if (write_row(core, call->thread, core->step_end_start, encoded, false) < 0)
        return -1;
    core->step_tick = core->tick;
    if (!core->inspecting && core->step < core->wake_step && core->tick < core->wake_tick)
        return 0;
    core->wake_tick = core->tick + core->wake_ticks;
    return discard(PyObject_CallFunction(core->on_step, "L", core->step));
}
