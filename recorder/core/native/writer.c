/* Adds the time to encoded rows, and appends them to the ring buffer. */
#include "core.h"

#include <time.h>

static long long microseconds(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000LL + now.tv_nsec / 1000;
}

void start_clock(Core *core)
{
    core->epoch = microseconds(CLOCK_REALTIME) - microseconds(CLOCK_MONOTONIC);
    core->tick = core->next_clock_tick = 0;
}

int attach_ring(Core *core, PyObject *ring)
{
    unsigned long long memory, size, end, start;
    PyObject *layout = PyObject_CallMethod(ring, "addresses", NULL);
    bool is_valid = layout && PyArg_ParseTuple(layout, "KKKK", &memory, &size, &end, &start);
    Py_XDECREF(layout);
    if (!is_valid)
        return -1;
    PyObject *earlier = core->ring.owner;
    core->ring = (Ring){Py_NewRef(ring), (char *)(uintptr_t)memory, size,
                        (uint64_t *)(uintptr_t)end, (uint64_t *)(uintptr_t)start};
    Py_XDECREF(earlier);
    return 0;
}

typedef struct {
    const char *bytes;
    size_t length;
} Piece;

/* Appends all the pieces, or nothing if they do not fit. */
static bool ring_append(Ring *ring, const Piece *pieces, size_t count)
{
    if (!ring->owner)
        return false;
    uint64_t length = 0, end = *ring->end;
    for (size_t i = 0; i < count; i++)
        length += pieces[i].length;
    /* The positions lie in a shared file, so the first test keeps the copy in bounds even if
     * something has overwritten them. */
    if (length > ring->size ||
        end + length - __atomic_load_n(ring->start, __ATOMIC_ACQUIRE) > ring->size)
        return false;
    uint64_t offset = end % ring->size;
    for (size_t i = 0; i < count; i++) {
        size_t room = ring->size - offset, size = pieces[i].length;
        size_t first = size < room ? size : room;
        memcpy(ring->memory + offset, pieces[i].bytes, first);
        memcpy(ring->memory, pieces[i].bytes + first, size - first);
        offset = size < room ? offset + size : size - first;
    }
    /* The supervisor must not see the new end before the bytes. */
    __atomic_store_n(ring->end, end + length, __ATOMIC_RELEASE);
    return true;
}

/* Encodes a number below 2^32 as msgpack does, and returns its length. */
static size_t encode_ticks(unsigned char out[5], uint32_t ticks)
{
    if (ticks < 0x80) {
        out[0] = (unsigned char)ticks;
        return 1;
    }
    size_t size = ticks <= 0xff ? 1 : ticks <= 0xffff ? 2 : 4;
    out[0] = size == 1 ? 0xcc : size == 2 ? 0xcd : 0xce;
    for (size_t i = 0; i < size; i++)
        out[size - i] = (unsigned char)(ticks >> 8 * i);
    return size + 1;
}

static PyObject *pack_value(Core *core, PyObject *fields, PyObject *value)
{
    Py_ssize_t count = PyTuple_Size(fields);
    PyObject *all = count < 0 ? NULL : PyTuple_New(count + 1);
    if (!all)
        return NULL;
    for (Py_ssize_t i = 0; i < count; i++)
        PyTuple_SetItem(all, i, Py_NewRef(PyTuple_GetItem(fields, i)));
    PyTuple_SetItem(all, count, Py_NewRef(value));
    replace(&all, call_with(core->pack, all));
    return all;
}

static int append_with_clock(Core *core, Piece row)
{
    char *clock;
    Py_ssize_t length;
    PyObject *packed = PyLong_FromLongLong(core->tick * core->tick_microseconds);
    if (packed)
        replace(&packed, pack_value(core, core->clock_fields, packed));
    int fitted = -1;
    if (packed && PyBytes_AsStringAndSize(packed, &clock, &length) == 0) {
        core->next_clock_tick = core->tick + core->ticks_between_clocks;
        fitted = ring_append(&core->ring, (Piece[]){{clock, length}, row}, 2);
    }
    Py_XDECREF(packed);
    return fitted;
}

int append_row(Core *core, PyObject *row, bool is_timed)
{
    char *bytes;
    Py_ssize_t length;
    if (PyBytes_AsStringAndSize(row, &bytes, &length) < 0)
        return -1;
    if (!is_timed && core->next_clock_tick)
        return ring_append(&core->ring, &(Piece){bytes, length}, 1);

    long long previous = core->tick;
    core->tick = (core->epoch + microseconds(CLOCK_MONOTONIC)) / core->tick_microseconds;
    if (core->tick >= core->next_clock_tick)
        return append_with_clock(core, (Piece){bytes, length});

    /* The zero that stands for the time follows the array's header and the kind. */
    Py_ssize_t at = (unsigned char)bytes[0] == 0xdc ? 3 : 1;
    if (at < length)
        at += (unsigned char)bytes[at] == 0xcc ? 2 : 1;
    if (at >= length || bytes[at] != 0) {
        PyErr_SetString(PyExc_ValueError, "not a row without a time");
        return -1;
    }
    unsigned char ticks[5];
    Piece pieces[] = {{bytes, at},
                      {(char *)ticks, encode_ticks(ticks, (uint32_t)(core->tick - previous))},
                      {bytes + at + 1, length - at - 1}};
    return ring_append(&core->ring, pieces, 3);
}

int write_row(Core *core, PyObject *row, bool is_timed)
{
    ThreadState *thread = current_thread(core);
    if (!thread)
        return -1;
    if (core->has_backlog || (PyObject *)thread != core->last_thread) {
        PyObject *answer = PyObject_CallNoArgs(core->catch_up);
        bool may_write = answer == Py_True;
        if (discard(answer) < 0)
            return -1;
        if (!may_write)
            return 0;
    }
    int fitted = append_row(core, row, is_timed);
    return fitted < 0 ? -1 : fitted ? 0 : discard(PyObject_CallNoArgs(core->on_full));
}

int write_value(Core *core, PyObject *fields, PyObject *value)
{
    PyObject *row = pack_value(core, fields, value);
    int status = row ? write_row(core, row, false) : -1;
    Py_XDECREF(row);
    return status;
}
