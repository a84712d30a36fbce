/* Each thread's state, and the key of its stack. */
#include "core.h"

static void thread_dealloc(ThreadState *self)
{
    Py_XDECREF(self->calls);
    Py_XDECREF(self->claims);
    free_object((PyObject *)self);
}

static PyMemberDef thread_members[] = {
    {"serial", T_LONGLONG, offsetof(ThreadState, serial), READONLY, NULL},
    {"in_recorder", T_BOOL, offsetof(ThreadState, in_recorder), 0, NULL},
    {"calls", T_OBJECT, offsetof(ThreadState, calls), READONLY, NULL},
    {"claims", T_OBJECT, offsetof(ThreadState, claims), 0, NULL},
    {0},
};

static PyType_Slot thread_slots[] = {
    {Py_tp_dealloc, thread_dealloc},
    {Py_tp_members, thread_members},
    {0},
};

PyType_Spec thread_spec = {"_core.ThreadState", sizeof(ThreadState), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, thread_slots};

ThreadState *current_thread(Core *core)
{
    PyObject *storage = PyThreadState_GetDict();
    if (!storage)
        return (ThreadState *)PyErr_NoMemory();
    ThreadState *state = (ThreadState *)PyDict_GetItemWithError(storage, (PyObject *)core);
    if (state || PyErr_Occurred())
        return state;
    if (!(state = (ThreadState *)PyType_GenericAlloc(thread_type, 0)))
        return NULL;
    state->serial = ++core->threads;
    state->calls = PyList_New(0);
    bool failed = !state->calls || PyDict_SetItem(storage, (PyObject *)core, (PyObject *)state) < 0;
    Py_DECREF(state);
    return failed ? NULL : state;
}

/* Returns `prefix`, followed by each frame's code address and instruction offset, as bytes. */
PyObject *stack_key(const uint64_t *prefix, size_t length)
{
    uint64_t small[256], *words = small;
    size_t capacity = sizeof small / sizeof *small;
    if (length)
        memcpy(words, prefix, length * sizeof *words);

    PyObject *frame = (PyObject *)PyEval_GetFrame();
    frame = Py_NewRef(frame ? frame : Py_None);
    while (frame && frame != Py_None) {
        if (length + 2 > capacity) {
            uint64_t *larger = PyMem_Malloc((capacity *= 2) * sizeof *words);
            if (!larger) {
                replace(&frame, PyErr_NoMemory());
                break;
            }
            memcpy(larger, words, length * sizeof *words);
            if (words != small)
                PyMem_Free(words);
            words = larger;
        }
        PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
        words[length++] = (uintptr_t)code;
        Py_DECREF(code);
        /* The functions that read these two attributes are outside the limited API. */
        PyObject *offset = PyObject_GetAttr(frame, names.f_lasti);
        words[length++] = offset ? (uint64_t)PyLong_AsLong(offset) : 0;
        replace(&frame, offset ? PyObject_GetAttr(frame, names.f_back) : NULL);
        Py_XDECREF(offset);
    }

    PyObject *key = frame ? PyBytes_FromStringAndSize((char *)words, length * sizeof *words) : NULL;
    Py_XDECREF(frame);
    if (words != small)
        PyMem_Free(words);
    return key;
}
