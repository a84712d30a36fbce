/* The core in C. ../python_core.py is its twin, and describes every class and method.
 *
 * This code uses only the limited API of Python 3.10 and no header of torch, because it is loaded
 * into the job's own interpreter, whichever version that is. It runs with the GIL held. Any call
 * into Python, and any allocation, may run other code, so it owns a reference to whatever it uses
 * across one. A function that returns int gives -1, with an exception set, on failure.
 */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <structmember.h>

#pragma GCC visibility push(hidden)

/* The positions of fields in the tuples of plans.py and interface.py. */
enum { PLAN_EVENT, PLAN_BEFORE, PLAN_BEGUN, PLAN_RETURNED, PLAN_RAISED, PLAN_FLAGS, PLAN_ROW,
       PLAN_GUARDS, PLAN_RECEIVER, PLAN_LENGTH };
enum { TENSOR_TYPE, TENSOR_FLOAT32, TENSOR_GRAD, TENSOR_VERSION, TENSOR_NEXT_SEQUENCE };
enum { IGNORES_NESTED = 1, BACKWARD = 2, STEP = 4, TRANSITION = 8, INSPECTED = 16 };
enum { GRADIENT_NONE, GRADIENT_FRESH, GRADIENT_USED };
#define NO_ARGUMENT (-1)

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

/* The bound `__enter__` and `__exit__` of a context manager. */
typedef struct {
    PyObject *enter, *exit;
} Context;

typedef struct {
    PyObject_HEAD
    long long serial;
    char in_recorder;
    PyObject *calls, *claims;
} ThreadState;

typedef struct {
    PyObject_HEAD
    PyObject *settings; /* owns the next five */
    PyObject *pack, *return_row, *clock_fields, *step_end_fields, *action_types;
    long long tick_microseconds, ticks_between_clocks, wake_ticks;

    PyObject *catch_up, *on_full, *on_raise, *on_step, *on_close, *describe_change;
    PyObject *plans, *changes, *last_values, *updates_since_primary, *tensors, *claims;
    PyObject *last_thread;
    Context lock, isolation;
    char inspecting, is_ending, has_backlog;
    long long step, wake_step, updates, primary, previous, backward_passes, threads;

    Ring ring;
    long long epoch, tick, next_clock_tick, wake_tick, step_tick;

    Stamp *stamps; /* by parameter id */
    Py_ssize_t stamp_count, used_gradients;
} Core;

typedef struct {
    PyObject_HEAD
    Core *core;
    PyObject *describe, *fail;
    bool is_method;
} Site;

typedef struct {
    PyObject_HEAD
    Site *site;
    PyObject *args, *kwargs, *key, *plan, *result, *error;
    const void *receiver;
    long flags;
    long long updates_at_start;
    bool has_row, is_counted, is_closing;
} Call;

#define NAMES(X) \
    X(f_back) X(f_lasti) X(params) X(lr) X(dtype) X(is_cpu) X(ndim) X(storage_offset) X(data_ptr)
#define DECLARE(name) PyObject *name;
extern struct Names { NAMES(DECLARE) } names;

extern PyTypeObject *thread_type, *site_type, *call_type;
extern PyType_Spec thread_spec, site_spec, call_spec;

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

/* module.c */
void free_object(PyObject *self);

/* threads.c */
ThreadState *current_thread(Core *core); /* borrowed */
PyObject *stack_key(const uint64_t *prefix, size_t length);

/* writer.c */
void start_clock(Core *core);
int attach_ring(Core *core, PyObject *ring);
int append_row(Core *core, PyObject *row, bool is_timed); /* 1 if it fitted */
int write_row(Core *core, PyObject *row, bool is_timed);
int write_value(Core *core, PyObject *fields, PyObject *value);

/* actions.c */
PyObject *read_value(Call *call, PyObject *reader);
PyObject *try_read(Call *call, PyObject *reader); /* None if the reader raises an Exception */
int run_action(Call *call, PyObject *action);
int end_step(Core *core);

/* gradients.c */
PyObject *addresses_of(PyObject *tensors);
int scan_gradients(Call *call, PyObject *action);
int mark_used(Call *call, PyObject *action);

#pragma GCC visibility pop
