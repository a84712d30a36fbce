/* Adds the time to encoded rows, and appends them to the ring buffer. */
#include "core.h"

#include <time.h>

/* The first bytes of msgpack values. The four unsigned integers of 1 to 8 bytes are consecutive. */
enum { FLOAT32 = 0xca, FLOAT64 = 0xcb, UINT8 = 0xcc, ARRAY16 = 0xdc };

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

/* Appends all the pieces, or nothing if they do not fit. */
static bool ring_append(Ring *ring, const Bytes *pieces, Py_ssize_t count)
{
    if (!ring->owner)
        return false;
    uint64_t length = 0, end = *ring->end;
    for (Py_ssize_t i = 0; i < count; i++)
        length += pieces[i].size;
    /* The positions lie in a shared file, so the first test keeps the copy in bounds even if
     * something has overwritten them. */
    if (length > ring->size ||
        end + length - __atomic_load_n(ring->start, __ATOMIC_ACQUIRE) > ring->size)
        return false;
    uint64_t offset = end % ring->size;
    for (Py_ssize_t i = 0; i < count; i++)
        for (Py_ssize_t j = 0; j < pieces[i].size; j++) {
            ring->memory[offset++] = pieces[i].data[j];
            offset = offset == ring->size ? 0 : offset;
        }
    /* The supervisor must not see the new end before the bytes. */
    __atomic_store_n(ring->end, end + length, __ATOMIC_RELEASE);
    return true;
}

static Bytes big_endian(char buffer[9], int first_byte, uint64_t value, int size)
{
    buffer[0] = (char)first_byte;
    for (int i = 0; i < size; i++)
        buffer[size - i] = (char)(value >> 8 * i);
    return (Bytes){buffer, size + 1};
}

Bytes encode_integer(char buffer[9], uint64_t value)
{
    if (value < 0x80)
        return big_endian(buffer, (int)value, 0, 0);
    int width = (value > UINT8_MAX) + (value > UINT16_MAX) + (value > UINT32_MAX);
    return big_endian(buffer, UINT8 + width, value, 1 << width);
}

Bytes encode_float(char buffer[9], double value)
{
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return big_endian(buffer, FLOAT64, bits, 8);
}

Bytes encode_float32(char buffer[9], float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return big_endian(buffer, FLOAT32, bits, 4);
}

/* Returns the position of the zero that stands for the time: after the array's header and the kind.
 */
static Py_ssize_t time_position(Bytes row)
{
    Py_ssize_t at = row.size && (unsigned char)row.data[0] == ARRAY16 ? 3 : 1;
    return at + (at < row.size && (unsigned char)row.data[at] == UINT8 ? 2 : 1);
}

/* Appends `row`, followed by the bytes of `rest`. */
bool append_row(Core *core, Bytes row, Bytes rest, bool is_timed)
{
    Py_ssize_t at = time_position(row);
    if ((!is_timed && core->next_clock_tick) || at >= row.size)
        return ring_append(&core->ring, (Bytes[]){row, rest}, 2);

    char buffer[9];
    long long previous = core->tick;
    core->tick = (core->epoch + microseconds(CLOCK_MONOTONIC)) / core->tick_microseconds;
    if (core->tick >= core->next_clock_tick) {
        core->next_clock_tick = core->tick + core->ticks_between_clocks;
        Bytes now = encode_integer(buffer, core->tick * core->tick_microseconds);
        return ring_append(&core->ring, (Bytes[]){core->clock_start, now, row, rest}, 4);
    }
    Bytes pieces[] = {{row.data, at},
                      encode_integer(buffer, core->tick - previous),
                      {row.data + at + 1, row.size - at - 1},
                      rest};
    return ring_append(&core->ring, pieces, LENGTH(pieces));
}

int write_row(Core *core, ThreadState *thread, Bytes row, Bytes rest, bool is_timed)
{
    /* Another thread may write as soon as `catch_up` has released the lock. */
    for (bool is_needed = core->has_backlog; is_needed || (PyObject *)thread != core->last_thread;
         is_needed = false) {
        PyObject *answer = PyObject_CallNoArgs(core->catch_up);
        bool may_write = answer == Py_True;
        if (discard(answer) < 0)
            return -1;
        if (!may_write)
            return 0;
    }
    return append_row(core, row, rest, is_timed) ? 0 : discard(PyObject_CallNoArgs(core->on_full));
}
