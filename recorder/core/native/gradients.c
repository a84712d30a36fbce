/* Scans gradients. No reference to a parameter or a gradient is kept. */
#include "core.h"

static bool is_sequence(PyObject *value)
{
    return value && (PyList_Check(value) || PyTuple_Check(value));
}

static PyObject *as_tuple(PyObject *sequence)
{
    return PyList_Check(sequence) ? PyList_AsTuple(sequence) : Py_NewRef(sequence);
}

/* Returns a tuple of the items. A parameter group gives its tensors, and then None. */
static PyObject *flatten(PyObject *tensors)
{
    if (!is_sequence(tensors)) {
        PyErr_SetString(PyExc_TypeError, "expected a list or a tuple");
        return NULL;
    }
    PyObject *items = as_tuple(tensors);
    if (!items || PyTuple_Size(items) == 0 || !PyDict_Check(PyTuple_GetItem(items, 0)))
        return items;
    PyObject *flat = PyList_New(0);
    for (Py_ssize_t i = 0; flat && i < PyTuple_Size(items); i++) {
        PyObject *group = PyTuple_GetItem(items, i);
        PyObject *members = PyDict_Check(group) ? PyDict_GetItem(group, names.params) : NULL;
        Py_XINCREF(members);
        Py_ssize_t end = PyList_Size(flat);
        if ((is_sequence(members) && PyList_SetSlice(flat, end, end, members) < 0) ||
            PyList_Append(flat, Py_None) < 0)
            Py_CLEAR(flat);
        Py_XDECREF(members);
    }
    replace(&items, flat ? PyList_AsTuple(flat) : NULL);
    Py_XDECREF(flat);
    return items;
}

PyObject *addresses_of(PyObject *tensors)
{
    PyObject *flat = flatten(tensors);
    if (!flat)
        return NULL;
    Py_ssize_t count = PyTuple_Size(flat);
    PyObject *result = PyBytes_FromStringAndSize(NULL, count * sizeof(uint64_t));
    char *out = result ? PyBytes_AsString(result) : NULL;
    for (Py_ssize_t i = 0; out && i < count; i++) {
        uint64_t address = (uintptr_t)PyTuple_GetItem(flat, i);
        memcpy(out + i * sizeof address, &address, sizeof address);
    }
    Py_DECREF(flat);
    return result;
}

static int32_t id_at(const char *ids, Py_ssize_t index)
{
    int32_t id;
    memcpy(&id, ids + index * sizeof id, sizeof id);
    return id;
}

/* Returns a parameter's stamp, which is valid until other code runs. */
static Stamp *stamp_of(Core *core, int32_t parameter)
{
    if (parameter >= core->stamp_count) {
        Py_ssize_t count = 2 * (Py_ssize_t)parameter + 64;
        Stamp *larger = PyMem_Realloc(core->stamps, count * sizeof *larger);
        if (!larger)
            return (Stamp *)PyErr_NoMemory();
        memset(larger + core->stamp_count, 0, (count - core->stamp_count) * sizeof *larger);
        core->stamps = larger;
        core->stamp_count = count;
    }
    return &core->stamps[parameter];
}

static void set_state(Core *core, Stamp *stamp, int state)
{
    core->used_gradients += (state == GRADIENT_USED) - (stamp->state == GRADIENT_USED);
    stamp->state = state;
}

/* One byte for each parameter id, which is set if the parameter is claimed. */
typedef struct {
    const char *flags;
    Py_ssize_t count;
} Claims;

static Claims claims_in(PyObject *bytes)
{
    bool is_bytes = bytes && PyBytes_Check(bytes);
    return is_bytes ? (Claims){PyBytes_AsString(bytes), PyBytes_Size(bytes)} : (Claims){NULL, 0};
}

static bool is_claimed(Claims claims, int32_t parameter)
{
    return parameter < claims.count && claims.flags[parameter];
}

typedef struct {
    Core *core;
    Claims by_any_thread, by_this_thread;
    PyObject *grad, *version; /* descriptors, which are quicker than a lookup by name */
    descrgetfunc get_grad, get_version;
    bool accumulating, has_any;
    int32_t *change;
    Py_ssize_t changed;
} Scan;

static int scan_tensor(Scan *scan, PyObject *tensor, int32_t parameter)
{
    PyObject *gradient = scan->get_grad(scan->grad, tensor, NULL);
    if (!gradient)
        return -1;
    const void *address = gradient == Py_None ? NULL : gradient;
    PyObject *number = address ? scan->get_version(scan->version, gradient, NULL) : NULL;
    long long version = number ? PyLong_AsLongLong(number) : 0;
    if (address && !number)
        PyErr_Clear(); /* a gradient that was made in inference mode has no version */
    Py_XDECREF(number);
    Py_DECREF(gradient);

    Stamp *stamp = stamp_of(scan->core, parameter);
    if (!stamp)
        return -1;
    scan->has_any |= address != NULL;
    if (stamp->address == address && stamp->version == version)
        return 0;
    stamp->address = address;
    stamp->version = version;
    scan->change[scan->changed++] = address ? parameter : ~parameter;
    if (!address)
        set_state(scan->core, stamp, GRADIENT_NONE);
    else if (!scan->accumulating || stamp->state == GRADIENT_NONE)
        set_state(scan->core, stamp, GRADIENT_FRESH);
    return 0;
}

static int scan_list(Scan *scan, Call *call, PyObject *list)
{
    PyObject *reader;
    const char *addresses, *ids;
    Py_ssize_t addresses_size, ids_size;
    if (!PyArg_ParseTuple(list, "Oy#y#", &reader, &addresses, &addresses_size, &ids, &ids_size))
        return -1;
    Py_ssize_t count = Py_MIN(addresses_size / 8, ids_size / 4);
    /* One more entry is left for `by_call`. */
    int32_t *change = PyMem_Realloc(scan->change, (scan->changed + count + 1) * sizeof *change);
    if (!change)
        return discard(PyErr_NoMemory());
    scan->change = change;

    PyObject *tensors = try_read(call, reader);
    if (!tensors || tensors == Py_None)
        return discard(tensors);
    replace(&tensors, flatten(tensors));
    if (!tensors)
        return -1;
    count = Py_MIN(count, PyTuple_Size(tensors));
    int status = 0;
    for (Py_ssize_t i = 0; status == 0 && i < count; i++) {
        PyObject *tensor = PyTuple_GetItem(tensors, i);
        uint64_t address = (uintptr_t)tensor;
        int32_t id = id_at(ids, i);
        if (id >= 0 && memcmp(&address, addresses + 8 * i, 8) == 0 &&
            (is_claimed(scan->by_this_thread, id) || !is_claimed(scan->by_any_thread, id)))
            status = scan_tensor(scan, tensor, id);
    }
    Py_DECREF(tensors);
    return status;
}

static int write_change(Scan *scan, bool by_call)
{
    Core *core = scan->core;
    scan->change[scan->changed++] = by_call;
    PyObject *key = PyBytes_FromStringAndSize((char *)scan->change, scan->changed * sizeof(int32_t));
    if (!key)
        return -1;
    PyObject *row = PyDict_GetItem(core->changes, key);
    row = row ? Py_NewRef(row) : call_with(core->describe_change, key);
    int status = !row ? -1 : row == Py_None ? 0 : write_row(core, row, false);
    Py_XDECREF(row);
    Py_DECREF(key);
    return status;
}

static descrgetfunc getter_of(PyObject *descriptor)
{
    return descriptor ? PyType_GetSlot(Py_TYPE(descriptor), Py_tp_descr_get) : NULL;
}

int scan_gradients(Call *call, PyObject *action)
{
    PyObject *lists, *by_call, *accumulating, *if_none;
    if (!PyArg_UnpackTuple(action, "ScanGradients", 4, 4, &lists, &by_call, &accumulating, &if_none))
        return -1;
    Scan scan = {.core = call->site->core, .accumulating = accumulating == Py_True};
    ThreadState *thread = current_thread(scan.core);
    if (!thread)
        return -1;
    PyObject *all_claims = Py_XNewRef(scan.core->claims), *own_claims = Py_XNewRef(thread->claims);
    scan.by_any_thread = claims_in(all_claims);
    scan.by_this_thread = claims_in(own_claims);
    PyObject *access = Py_NewRef(scan.core->tensors);
    scan.get_grad = getter_of(scan.grad = PyTuple_GetItem(access, TENSOR_GRAD));
    scan.get_version = getter_of(scan.version = PyTuple_GetItem(access, TENSOR_VERSION));

    int status = 0;
    if (!scan.get_grad || !scan.get_version || !PyTuple_Check(lists)) {
        PyErr_SetString(PyExc_TypeError, "gradients cannot be scanned");
        status = -1;
    }
    for (Py_ssize_t i = 0; status == 0 && i < PyTuple_Size(lists); i++)
        status = scan_list(&scan, call, PyTuple_GetItem(lists, i));
    if (status == 0 && scan.changed)
        status = write_change(&scan, by_call == Py_True);
    if (status == 0 && !scan.has_any && if_none != Py_None)
        status = discard(call_with(if_none, (PyObject *)call));
    PyMem_Free(scan.change);
    Py_DECREF(access);
    Py_XDECREF(all_claims);
    Py_XDECREF(own_claims);
    return status;
}

int mark_used(Call *call, PyObject *action)
{
    Core *core = call->site->core;
    const char *ids;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(action, "y#", &ids, &size))
        return -1;
    for (Py_ssize_t i = 0; i < size / 4; i++) {
        int32_t id = id_at(ids, i);
        if (id >= 0 && id < core->stamp_count && core->stamps[id].state != GRADIENT_NONE)
            set_state(core, &core->stamps[id], GRADIENT_USED);
    }
    return 0;
}
