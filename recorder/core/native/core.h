/* The core in C. ../python_core.py is its twin, and describes every class and method.
 *
 * This code uses only the limited API of Python 3.10 and no header of torch, because it is loaded
 * into the job's own interpreter, whichever version that is. A function that returns int gives -1,
 * with an exception set, on failure.
 *
 * A training step evicts this code from the CPU's caches between any two calls, so its cost follows
 * the amount of code that it touches, Python's included. That is why plans are compiled to structs,
 * and why the usual readers and values are handled here and not by calling Python's own functions.
 *
 * Unlike the twin, it takes no lock: it holds the GIL, and its callbacks take the lock themselves.
 * A callback or an allocation may run other code, so it owns what it uses across either.
 */
#pragma once

#include <Python.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <structmember.h>

#pragma GCC visibility push(hidden)

#define LENGTH(array) ((Py_ssize_t)(sizeof(array) / sizeof *(array)))

/* These mirror `Flags` and `NO_ARGUMENT` in plans.py, and `GradientState` in interface.py. */
enum { IGNORES_NESTED = 1, BACKWARD = 2, STEP = 4, TRANSITION = 8, INSPECTED = 16 };
enum { GRADIENT_NONE, GRADIENT_FRESH, GRADIENT_USED };
#define NO_ARGUMENT (-1)

typedef struct Call Call;

typedef struct {
    const char *data;
    Py_ssize_t size;
} Bytes;

/* The two arguments for an `O&` of PyArg_ParseTuple. Its own `y#` would not do: once compiled
 * against Python 3.13, that fails under earlier versions. */
#define BYTES(field) to_bytes, &(field)
#define NO_BYTES ((Bytes){NULL, 0})

/* A Gradients row holds five small values. */
#define MAX_GRADIENTS_ROW 32

/* Compiled plans. Their objects and bytes are borrowed from the tuple that they were made from. */

typedef struct {
    enum { ATTRIBUTE, ITEM, TYPE, TRUTH, CALLABLE, ADDRESSES, FUNCTION } kind;
    PyObject *operand;
    Py_ssize_t index;
} ReaderStep;

typedef struct {
    Py_ssize_t position, step_count;
    PyObject *name;
    ReaderStep *steps;
} Reader;

typedef struct {
    Reader reader;
    PyObject *expected;
} Guard;

typedef struct {
    Reader reader;
    Bytes addresses, ids;
} ParameterList;

/* The `numbers` of a `Band` in traces/spikes.py. */
typedef struct {
    double mean, deviation, limit, rate, width;
} Band;

/* One struct serves all kinds of action, each of which uses a few of the fields. */
typedef struct Action {
    int (*run)(Call *, struct Action *);
    Reader reader;
    PyObject *callback, *fields, *value;
    Bytes row_start, ids;
    long long number, limit;
    int64_t *marks;
    Band *band;
    bool by_call, accumulating, unless_nested;
    ParameterList *lists;
    Py_ssize_t list_count;
    /* A scan's working space, and its last change with that change's row. */
    int32_t *change, *last_change;
    Py_ssize_t last_change_length;
    Bytes last_row;
} Action;

typedef struct {
    Action *items;
    Py_ssize_t count;
} Actions;

typedef struct {
    PyObject_HEAD
    PyObject *source, *event, *receiver;
    Bytes row;
    long flags;
    long long stack;
    Guard *guards;
    Py_ssize_t guard_count;
    Actions before, begun, returned, raised;
    void *blocks; /* a linked list of all the memory that it has allocated */
} Plan;

/* What the last scan found in one parameter's gradient. The address is never followed. */
typedef struct {
    const void *address;
    long long version;
    int state;
} Stamp;

/* A ring of the memory-mapped file. `owner` keeps the map alive. */
typedef struct {
    PyObject *owner;
    char *memory;
    uint64_t size, *end, *start;
} Ring;

typedef struct {
    PyObject *descriptor;
    descrgetfunc get;
} Getter;

/* `TensorAccess`, which `source` is. */
typedef struct {
    PyObject *source;
    PyTypeObject *type;
    PyObject *float32, *storage_offset, *data_ptr, *next_sequence, *no_overrides;
    Getter grad, version, dtype, is_cpu, ndim;
} Tensors;

typedef struct {
    PyObject_HEAD
    long long serial;
    char in_recorder;
    Call *innermost; /* owned, as is each call's `outer` */
    Call *spare;     /* an ended call, kept to save an allocation */
    PyObject *claims;
    PyObject *isolate, *restore; /* the `__enter__` and `__exit__` of its `no_overrides` */
} ThreadState;

typedef struct {
    PyObject_HEAD
    PyObject *settings; /* owns what the next two lines refer to */
    PyObject *pack, *action_types, *is_the_jobs;
    Bytes return_row, clock_start, step_end_start;
    long long tick_microseconds, ticks_between_clocks, wake_ticks;

    PyObject *catch_up, *on_full, *on_raise, *on_step, *on_close, *describe_change;
    PyObject *plans, *changes, *last_values, *updates_since_primary, *claims, *lock, *last_thread;
    PyObject *no_exception; /* the arguments for an `__exit__` */
    Tensors tensors;
    char inspecting, is_ending, has_backlog;
    long long step, wake_step, updates, primary, previous, backward_passes;
    long long generation; /* counts the changes to `plans` */

    ThreadState *recent_thread;
    uint64_t recent_thread_id;
    long long thread_count;

    Ring ring;
    long long epoch, tick, next_clock_tick, wake_tick, step_tick;

    Stamp *stamps; /* by parameter id */
    Py_ssize_t stamp_count, used_gradients;
    long long changes_found;
} Core;

typedef struct {
    PyObject_HEAD
    Core *core;
    PyObject *describe, *fail;
    bool is_method;
    /* The last entry that it found in the core's plans, and when. */
    PyObject *recent_plans;
    uint64_t recent_key;
    long long recent_generation;
} Site;

struct Call {
    PyObject_HEAD
    Site *site;
    Core *core;
    ThreadState *thread; /* set only while the core works on this call */
    Call *outer;
    Plan *plan;
    PyObject *args, *kwargs, *result, *error;
    const void *receiver, *frame; /* only compared */
    uint64_t key;
    long long updates_at_start;
    bool is_isolated, is_counted, is_closing;
};

extern struct Names {
    PyObject *f_back, *f_lasti, *params, *lr, *local_tensor;
} names;

extern PyTypeObject *thread_type, *site_type, *call_type, *plan_type;
extern PyType_Spec thread_spec, site_spec, call_spec, plan_spec;

/* Drops the result of a call whose value is not needed. */
static inline int discard(PyObject *result)
{
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static inline PyObject *call_with(PyObject *function, PyObject *argument)
{
    return PyObject_CallFunctionObjArgs(function, argument, NULL);
}

static inline void replace(PyObject **field, PyObject *new_reference)
{
    PyObject *old = *field;
    *field = new_reference;
    Py_XDECREF(old);
}

static inline PyObject *get(Getter getter, PyObject *object)
{
    return getter.get(getter.descriptor, object, NULL);
}

/* The data is NULL, with an exception set, for anything but bytes. */
static inline Bytes bytes_of(PyObject *bytes)
{
    const char *data = PyBytes_AsString(bytes);
    return (Bytes){data, data ? Py_SIZE(bytes) : 0};
}

static inline int to_bytes(PyObject *bytes_or_none, Bytes *out)
{
    *out = bytes_or_none == Py_None ? NO_BYTES : bytes_of(bytes_or_none);
    return out->data || bytes_or_none == Py_None;
}

static inline int type_error(const char *message)
{
    PyErr_SetString(PyExc_TypeError, message);
    return -1;
}

/* calls.c */
PyObject *take_exception(void);

/* module.c */
void free_object(PyObject *self);
PyObject *core_addresses(PyObject *self, PyObject *tensors);

/* threads.c */
void find_frame_functions(void);
ThreadState *current_thread(Core *core); /* borrowed */
uint64_t mix(uint64_t hash, uint64_t word);
int hash_stack(PyObject *frame, uint64_t *hash);

/* writer.c */
void start_clock(Core *core);
int attach_ring(Core *core, PyObject *ring);
bool append_row(Core *core, Bytes row, Bytes rest, bool is_timed);
int write_row(Core *core, ThreadState *thread, Bytes row, Bytes rest, bool is_timed);
Bytes encode_integer(char buffer[9], uint64_t value);
Bytes encode_float(char buffer[9], double value);
Bytes encode_float32(char buffer[9], float value);

/* plans.c */
void *allocate(Plan *plan, Py_ssize_t count, size_t size);
PyObject *compile_plan(Core *core, PyObject *source);

/* readers.c */
int compile_reader(Plan *plan, Reader *reader, PyObject *source);
PyObject *read_value(Call *call, const Reader *reader);
PyObject *try_read(Call *call, const Reader *reader); /* None if the reader raises */
int guard_holds(Call *call, const Guard *guard);
int isolate(Call *call);

/* actions.c */
int read_scalar(Call *call, Action *action);
int read_rates(Call *call, Action *action);
int write_if_changed(Call *call, Action *action);
int mark_sequence(Call *call, Action *action);
int count_update(Call *call, Action *action);
int if_step_is_long(Call *call, Action *action);
int evaluate(Call *call, Action *action);
int call_function(Call *call, Action *action);
int end_step(Call *call);

/* gradients.c */
PyObject *addresses_of(PyObject *tensors);
int has_addresses(PyObject *tensors, PyObject *addresses);
int scan_gradients(Call *call, Action *action);
int mark_used(Call *call, Action *action);

#pragma GCC visibility pop
