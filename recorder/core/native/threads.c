/* Each thread's state, and the key of its stack. */
#include "core.h"

#include <dlfcn.h>

static void thread_dealloc(ThreadState *self)
{
    Py_XDECREF((PyObject *)self->innermost);
    Py_XDECREF((PyObject *)self->spare);
    Py_XDECREF(self->claims);
    Py_XDECREF(self->isolate);
    Py_XDECREF(self->restore);
    free_object((PyObject *)self);
}

static PyObject *thread_calls(ThreadState *self, void *Py_UNUSED(unused))
{
    PyObject *calls = PyList_New(0);
    for (Call *call = self->innermost; calls && call; call = call->outer)
        if (PyList_Insert(calls, 0, (PyObject *)call) < 0)
            Py_CLEAR(calls);
    return calls;
}

static PyMemberDef thread_members[] = {
    {"in_recorder", T_BOOL, offsetof(ThreadState, in_recorder), 0, NULL},
    {"claims", T_OBJECT, offsetof(ThreadState, claims), 0, NULL},
    {0},
};

static PyGetSetDef thread_properties[] = {{"calls", (getter)thread_calls, NULL, NULL, NULL}, {0}};

static PyType_Slot thread_slots[] = {
    {Py_tp_dealloc, thread_dealloc},
    {Py_tp_members, thread_members},
    {Py_tp_getset, thread_properties},
    {0},
};

PyType_Spec thread_spec = {"_core.ThreadState", sizeof(ThreadState), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, thread_slots};

/* Returns the state that is stored with Python's own for this thread, and ends with it. */
static ThreadState *stored_state(Core *core)
{
    PyObject *storage = PyThreadState_GetDict();
    if (!storage)
        return (ThreadState *)PyErr_NoMemory();
    ThreadState *state = (ThreadState *)PyDict_GetItemWithError(storage, (PyObject *)core);
    if (state || PyErr_Occurred())
        return state;
    if (!(state = (ThreadState *)PyType_GenericAlloc(thread_type, 0)))
        return NULL;
    state->serial = ++core->thread_count;
    int status = PyDict_SetItem(storage, (PyObject *)core, (PyObject *)state);
    Py_DECREF(state);
    return status < 0 ? NULL : state;
}

ThreadState *current_thread(Core *core)
{
    uint64_t id = PyThreadState_GetID(PyThreadState_Get());
    if (core->recent_thread && id == core->recent_thread_id)
        return core->recent_thread;
    ThreadState *state = stored_state(core);
    if (state) {
        core->recent_thread_id = id;
        replace((PyObject **)&core->recent_thread, Py_NewRef((PyObject *)state));
    }
    return state;
}

/* These two are outside the limited API, and Python 3.10 lacks the second. Where they exist, they
 * are several times quicker than reading the attributes. */
static PyObject *(*get_back)(PyObject *frame);
static int (*get_offset)(PyObject *frame);

static PyObject *back_attribute(PyObject *frame)
{
    PyObject *back = PyObject_GetAttr(frame, names.f_back);
    if (back == Py_None)
        Py_CLEAR(back);
    return back;
}

static int offset_attribute(PyObject *frame)
{
    PyObject *number = PyObject_GetAttr(frame, names.f_lasti);
    long offset = number ? PyLong_AsLong(number) : -1;
    Py_XDECREF(number);
    return (int)offset;
}

void find_frame_functions(void)
{
    if (!(get_back = dlsym(RTLD_DEFAULT, "PyFrame_GetBack")))
        get_back = back_attribute;
    if (!(get_offset = dlsym(RTLD_DEFAULT, "PyFrame_GetLasti")))
        get_offset = offset_attribute;
}

uint64_t mix(uint64_t hash, uint64_t word)
{
    hash = (hash ^ word) * 0x9E3779B97F4A7C15u;
    hash = (hash ^ hash >> 32) * 0xD6E8FEB86659FD93u;
    return hash ^ hash >> 32;
}

/* Continues a hash with each frame's code address and instruction offset. With 64 bits, the chance
 * that any two of a job's 50,000 stacks collide is below one in ten billion. */
int hash_stack(PyObject *frame, uint64_t *hash)
{
    Py_XINCREF(frame);
    while (frame) {
        PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
        *hash = mix(mix(*hash, (uintptr_t)code), get_offset(frame));
        Py_DECREF(code);
        replace(&frame, get_back(frame));
    }
    return PyErr_Occurred() ? -1 : 0;
}
