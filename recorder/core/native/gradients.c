/* Scans gradients. No reference to a parameter or a gradient is kept. */
#include "core.h"

/* Is shown an item of a list and its position, and returns nonzero to stop. */
typedef int (*Visitor)(void *context, PyObject *item, Py_ssize_t position);

static bool is_list(PyObject *value)
{
    return PyList_CheckExact(value) || PyList_Check(value);
}

static bool is_sequence(PyObject *value)
{
    return value && (is_list(value) || PyTuple_Check(value));
}

/* Returns an item, borrowed, or NULL past the end. A list may shrink while it is being visited. */
static PyObject *item_at(PyObject *sequence, Py_ssize_t index)
{
    if (index >= Py_SIZE(sequence))
        return NULL;
    return is_list(sequence) ? PyList_GetItem(sequence, index) : PyTuple_GetItem(sequence, index);
}

static int visit_items(PyObject *sequence, Visitor visit, void *context, Py_ssize_t *position)
{
    int status = 0;
    PyObject *item;
    Py_INCREF(sequence);
    for (Py_ssize_t i = 0; !status && (item = item_at(sequence, i)); i++)
        status = visit(context, item, (*position)++);
    Py_DECREF(sequence);
    return status;
}

/* Visits the items of a list or tuple, and counts them. A parameter group gives its tensors, and
 * then None. Returns the visitor's last result. */
static int visit_tensors(PyObject *tensors, Visitor visit, void *context, Py_ssize_t *count)
{
    if (!is_sequence(tensors))
        return type_error("expected a list or a tuple");
    PyObject *group = item_at(tensors, 0);
    if (!group || !PyDict_Check(group))
        return visit_items(tensors, visit, context, count);
    int status = 0;
    for (Py_ssize_t i = 0; !status && (group = item_at(tensors, i)); i++) {
        PyObject *members = PyDict_GetItem(group, names.params);
        if (is_sequence(members))
            status = visit_items(members, visit, context, count);
        if (!status)
            status = visit(context, Py_None, (*count)++);
    }
    return status;
}

static bool is_at(Bytes addresses, Py_ssize_t position, PyObject *item)
{
    uint64_t address = (uintptr_t)item;
    return (position + 1) * 8 <= addresses.size &&
           memcmp(addresses.data + position * 8, &address, 8) == 0;
}

static int store_address(void *out, PyObject *item, Py_ssize_t position)
{
    uint64_t address = (uintptr_t)item;
    Bytes *addresses = out;
    if ((position + 1) * 8 <= addresses->size)
        memcpy((char *)addresses->data + position * 8, &address, 8);
    return 0;
}

PyObject *addresses_of(PyObject *tensors)
{
    Py_ssize_t count = 0, stored = 0;
    if (visit_tensors(tensors, store_address, &(Bytes){NULL, 0}, &count) < 0)
        return NULL;
    PyObject *result = PyBytes_FromStringAndSize(NULL, count * 8);
    if (result) {
        Bytes addresses = bytes_of(result);
        visit_tensors(tensors, store_address, &addresses, &stored);
    }
    return result;
}

static int differs(void *addresses, PyObject *item, Py_ssize_t position)
{
    return !is_at(*(Bytes *)addresses, position, item);
}

int has_addresses(PyObject *tensors, PyObject *expected)
{
    Py_ssize_t count = 0;
    Bytes addresses = bytes_of(expected);
    int status = visit_tensors(tensors, differs, &addresses, &count);
    return status < 0 ? -1 : status == 0 && count * 8 == addresses.size;
}

static int32_t id_at(Bytes ids, Py_ssize_t position)
{
    int32_t id;
    memcpy(&id, ids.data + position * sizeof id, sizeof id);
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

static bool is_claimed(PyObject *claims, int32_t parameter)
{
    return claims && PyBytes_CheckExact(claims) && parameter < Py_SIZE(claims) &&
           PyBytes_AsString(claims)[parameter];
}

typedef struct {
    Call *call;
    Action *action;
    const ParameterList *list;
    Py_ssize_t changed;
    bool has_any;
} Scan;

static long long version_of(const Tensors *tensors, PyObject *tensor)
{
    PyObject *version = get(tensors->version, tensor);
    long long number = version ? PyLong_AsLongLong(version) : 0;
    if (discard(version) < 0)
        PyErr_Clear(); /* a gradient that was made in inference mode has no version */
    return number;
}

/* FSDP2 accumulates into a DTensor's local tensor, which leaves the DTensor's own version. */
static long long local_version_of(const Tensors *tensors, PyObject *gradient)
{
    if (Py_TYPE(gradient) == tensors->type)
        return 0;
    PyObject *local = PyObject_GenericGetAttr(gradient, names.local_tensor);
    bool is_plain = local && Py_TYPE(local) == tensors->type;
    long long number = is_plain ? version_of(tensors, local) : 0;
    if (discard(local) < 0)
        PyErr_Clear();
    return number;
}

/* Reads a gradient's address and version. Both stay zero if there is no gradient. */
static int read_stamp(const Tensors *tensors, PyObject *tensor, Stamp *found)
{
    Py_INCREF(tensor);
    PyObject *gradient = get(tensors->grad, tensor);
    Py_DECREF(tensor);
    if (gradient && gradient != Py_None) {
        found->address = gradient;
        found->version = version_of(tensors, gradient) + local_version_of(tensors, gradient);
    }
    return discard(gradient);
}

static int scan_tensor(void *context, PyObject *tensor, Py_ssize_t position)
{
    Scan *scan = context;
    Core *core = scan->call->core;
    if (!is_at(scan->list->addresses, position, tensor))
        return 0;
    int32_t parameter = id_at(scan->list->ids, position);
    PyObject *own_claims = scan->call->thread->claims;
    if (parameter < 0 || (own_claims != core->claims && is_claimed(core->claims, parameter) &&
                          !is_claimed(own_claims, parameter)))
        return 0;

    Stamp found = {0}, *stamp;
    if (read_stamp(&core->tensors, tensor, &found) < 0 || !(stamp = stamp_of(core, parameter)))
        return -1;
    scan->has_any |= found.address != NULL;
    if (stamp->address == found.address && stamp->version == found.version)
        return 0;
    stamp->address = found.address;
    stamp->version = found.version;
    scan->action->change[scan->changed++] = found.address ? parameter : ~parameter;
    if (!found.address)
        set_state(core, stamp, GRADIENT_NONE);
    else if (!scan->action->accumulating || stamp->state == GRADIENT_NONE)
        set_state(core, stamp, GRADIENT_FRESH);
    return 0;
}

/* Finds the row of a change, and keeps both in the action. Returns 0 if there is no row. */
static int describe_change(Core *core, Action *action, Py_ssize_t length)
{
    action->last_change_length = 0;
    PyObject *row = PyBytes_FromStringAndSize((char *)action->change, length * sizeof(int32_t));
    PyObject *known = row ? Py_XNewRef(PyDict_GetItem(core->changes, row)) : NULL;
    if (row)
        replace(&row, known ? known : call_with(core->describe_change, row));
    if (!row || !PyBytes_Check(row) || Py_SIZE(row) > MAX_GRADIENTS_ROW)
        return discard(row);
    action->last_row.size = Py_SIZE(row);
    memcpy((char *)action->last_row.data, PyBytes_AsString(row), action->last_row.size);
    memcpy(action->last_change, action->change, length * sizeof(int32_t));
    action->last_change_length = length;
    Py_DECREF(row);
    return 1;
}

static int write_change(Call *call, Action *action, Py_ssize_t length)
{
    call->core->changes_found++;
    action->change[length++] = action->by_call;
    bool is_same = length == action->last_change_length &&
                   memcmp(action->change, action->last_change, length * sizeof(int32_t)) == 0;
    int has_row = is_same ? 1 : describe_change(call->core, action, length);
    return has_row <= 0 ? has_row
                        : write_row(call->core, call->thread, action->last_row, NO_BYTES, false);
}

int scan_gradients(Call *call, Action *action)
{
    if (!call->core->tensors.source)
        return type_error("the core has no access to tensors");
    Scan scan = {call, action, NULL, 0, false};
    int status = isolate(call);
    for (Py_ssize_t i = 0; status == 0 && i < action->list_count; i++) {
        scan.list = &action->lists[i];
        Py_ssize_t count = 0;
        PyObject *tensors = try_read(call, &scan.list->reader);
        status = !tensors             ? -1
                 : tensors == Py_None ? 0
                                      : visit_tensors(tensors, scan_tensor, &scan, &count);
        Py_XDECREF(tensors);
    }
    if (status == 0 && scan.changed)
        status = write_change(call, action, scan.changed);
    if (status == 0 && !scan.has_any && action->callback != Py_None)
        status = call_function(call, action);
    return status;
}

int mark_used(Call *call, Action *action)
{
    Core *core = call->core;
    for (Py_ssize_t i = 0; i < action->ids.size / (Py_ssize_t)sizeof(int32_t); i++) {
        int32_t id = id_at(action->ids, i);
        if (id >= 0 && id < core->stamp_count && core->stamps[id].state != GRADIENT_NONE)
            set_state(core, &core->stamps[id], GRADIENT_USED);
    }
    return 0;
}
