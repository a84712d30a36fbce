/* Compiles the tuples of plans.py to the structs of core.h. */
#include "core.h"

typedef union Block {
    union Block *next;
    max_align_t alignment;
} Block;

/* Returns zeroed memory that lasts as long as the plan. A negative count is an earlier failure. */
void *allocate(Plan *plan, Py_ssize_t count, size_t size)
{
    if (count < 0)
        return NULL;
    Block *block = PyMem_Calloc(1, sizeof *block + count * size);
    if (!block)
        return PyErr_NoMemory();
    block->next = plan->blocks;
    plan->blocks = block;
    return block + 1;
}

static void plan_dealloc(Plan *self)
{
    for (Block *next, *block = self->blocks; block; block = next) {
        next = block->next;
        PyMem_Free(block);
    }
    Py_XDECREF(self->source);
    free_object((PyObject *)self);
}

static PyMemberDef plan_members[] = {{"source", T_OBJECT, offsetof(Plan, source), READONLY, NULL},
                                     {0}};

static PyType_Slot plan_slots[] = {
    {Py_tp_dealloc, plan_dealloc}, {Py_tp_members, plan_members}, {0}};

PyType_Spec plan_spec = {"_core.CompiledPlan", sizeof(Plan), 0,
                         Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, plan_slots};

#define FAILS_UNLESS(succeeded) ((succeeded) ? 0 : -1)

static int compile_scan(Plan *plan, Action *action, PyObject *source)
{
    PyObject *lists, *reader;
    int by_call, accumulating;
    if (!PyArg_ParseTuple(source, "O!ppO", &PyTuple_Type, &lists, &by_call, &accumulating,
                          &action->callback))
        return -1;
    action->by_call = by_call;
    action->accumulating = accumulating;
    action->list_count = PyTuple_Size(lists);
    if (!(action->lists = allocate(plan, action->list_count, sizeof *action->lists)))
        return -1;
    Py_ssize_t capacity = 1; /* for `by_call` */
    for (Py_ssize_t i = 0; i < action->list_count; i++) {
        ParameterList *list = &action->lists[i];
        if (!PyArg_ParseTuple(PyTuple_GetItem(lists, i), "OO&O&", &reader, BYTES(list->addresses),
                              BYTES(list->ids)) ||
            compile_reader(plan, &list->reader, reader) < 0)
            return -1;
        if (list->addresses.size != 2 * list->ids.size)
            return type_error("there must be one id for each address");
        capacity += list->ids.size / sizeof(int32_t);
    }
    return FAILS_UNLESS((action->change = allocate(plan, capacity, sizeof(int32_t))) &&
                        (action->last_change = allocate(plan, capacity, sizeof(int32_t))) &&
                        (action->last_row.data = allocate(plan, MAX_GRADIENTS_ROW, 1)));
}

static int compile_mark_used(Plan *Py_UNUSED(plan), Action *action, PyObject *source)
{
    return FAILS_UNLESS(PyArg_ParseTuple(source, "O&", BYTES(action->ids)));
}

/* Returns the memory of an `array` of at least `*length` items, and sets `*length`. The array is
 * consumed, and may be NULL after a failure. Its owner must never resize it. */
static void *array_memory(PyObject *array, unsigned long long *length)
{
    unsigned long long address, needed = *length;
    PyObject *layout = array ? PyObject_CallMethod(array, "buffer_info", NULL) : NULL;
    bool is_valid = layout && PyArg_ParseTuple(layout, "KK", &address, length) && *length >= needed;
    Py_XDECREF(array);
    Py_XDECREF(layout);
    if (!is_valid)
        type_error("expected a longer array");
    return is_valid ? (void *)(uintptr_t)address : NULL;
}

/* For ReadScalar, and for ReadRates, which has no band. */
static int compile_reading(Plan *plan, Action *action, PyObject *source)
{
    PyObject *reader, *band = Py_None;
    unsigned long long length = sizeof(Band) / sizeof(double);
    if (!PyArg_ParseTuple(source, "OSO|O", &reader, &action->fields, &action->callback, &band))
        return -1;
    if (band != Py_None &&
        !(action->band = array_memory(PyObject_GetAttrString(band, "numbers"), &length)))
        return -1;
    action->row_start = bytes_of(action->fields);
    return compile_reader(plan, &action->reader, reader);
}

static int compile_evaluate(Plan *plan, Action *action, PyObject *source)
{
    PyObject *reader = PyTuple_GetItem(source, 0);
    return reader ? compile_reader(plan, &action->reader, reader) : -1;
}

static int compile_write(Plan *Py_UNUSED(plan), Action *action, PyObject *source)
{
    if (!PyArg_ParseTuple(source, "SO", &action->fields, &action->value))
        return -1;
    action->row_start = bytes_of(action->fields);
    return 0;
}

static int compile_mark(Plan *Py_UNUSED(plan), Action *action, PyObject *source)
{
    PyObject *marks;
    if (!PyArg_ParseTuple(source, "OL", &marks, &action->number))
        return -1;
    /* It is a memoryview, which keeps its array from being moved. */
    unsigned long long length = 4;
    PyObject *array = PyMemoryView_Check(marks) ? PyObject_GetAttrString(marks, "obj") : NULL;
    if (!(action->marks = array_memory(array, &length)))
        return -1;
    action->limit = (long long)(length - 1) / 3;
    return 0;
}

static int compile_count(Plan *Py_UNUSED(plan), Action *action, PyObject *source)
{
    int unless_nested;
    if (!PyArg_ParseTuple(source, "LLp", &action->number, &action->limit, &unless_nested))
        return -1;
    action->value = PyTuple_GetItem(source, 0);
    action->unless_nested = unless_nested;
    return 0;
}

static int compile_timer(Plan *Py_UNUSED(plan), Action *action, PyObject *source)
{
    return FAILS_UNLESS(PyArg_ParseTuple(source, "LO", &action->limit, &action->callback));
}

/* In the order of NATIVE_ACTIONS. */
static const struct {
    int (*compile)(Plan *, Action *, PyObject *);
    int (*run)(Call *, Action *);
} kinds[] = {
    {compile_scan, scan_gradients},    {compile_mark_used, mark_used},
    {compile_reading, read_scalar},    {compile_reading, read_rates},
    {compile_write, write_if_changed}, {compile_mark, mark_sequence},
    {compile_count, count_update},     {compile_timer, if_step_is_long},
    {compile_evaluate, evaluate},
};

static int compile_action(Core *core, Plan *plan, Action *action, PyObject *source)
{
    for (Py_ssize_t i = 0; i < Py_MIN(LENGTH(kinds), PyTuple_Size(core->action_types)); i++)
        if ((PyObject *)Py_TYPE(source) == PyTuple_GetItem(core->action_types, i)) {
            action->run = kinds[i].run;
            return kinds[i].compile(plan, action, source);
        }
    *action = (Action){.run = call_function, .callback = source};
    return 0;
}

static int compile_actions(Core *core, Plan *plan, Actions *actions, PyObject *sources)
{
    actions->count = PyTuple_Size(sources);
    if (!(actions->items = allocate(plan, actions->count, sizeof *actions->items)))
        return -1;
    for (Py_ssize_t i = 0; i < actions->count; i++)
        if (compile_action(core, plan, &actions->items[i], PyTuple_GetItem(sources, i)) < 0)
            return -1;
    return 0;
}

static int compile_guards(Plan *plan, PyObject *sources)
{
    plan->guard_count = PyTuple_Size(sources);
    if (!(plan->guards = allocate(plan, plan->guard_count, sizeof *plan->guards)))
        return -1;
    for (Py_ssize_t i = 0; i < plan->guard_count; i++) {
        PyObject *reader;
        if (!PyArg_ParseTuple(PyTuple_GetItem(sources, i), "OO", &reader,
                              &plan->guards[i].expected) ||
            compile_reader(plan, &plan->guards[i].reader, reader) < 0)
            return -1;
    }
    return 0;
}

static int compile(Core *core, Plan *plan)
{
    PyObject *before, *begun, *returned, *raised, *guards;
    if (!PyArg_ParseTuple(plan->source, "OOOOOlO&OO", &plan->event, &before, &begun, &returned,
                          &raised, &plan->flags, BYTES(plan->row), &guards, &plan->receiver))
        return -1;
    if (plan->receiver != Py_None && !PyWeakref_CheckRef(plan->receiver))
        return type_error("a plan's receiver must be a weak reference");
    if (plan->flags & TRANSITION) { /* a call's event begins with its stack */
        PyObject *stack = PyTuple_GetItem(plan->event, 0);
        if (!stack || ((plan->stack = PyLong_AsLongLong(stack)) < 0 && PyErr_Occurred()))
            return -1;
    }
    return FAILS_UNLESS(compile_actions(core, plan, &plan->before, before) == 0 &&
                        compile_actions(core, plan, &plan->begun, begun) == 0 &&
                        compile_actions(core, plan, &plan->returned, returned) == 0 &&
                        compile_actions(core, plan, &plan->raised, raised) == 0 &&
                        compile_guards(plan, guards) == 0);
}

PyObject *compile_plan(Core *core, PyObject *source)
{
    Plan *plan = (Plan *)PyType_GenericAlloc(plan_type, 0);
    if (!plan)
        return NULL;
    plan->source = Py_NewRef(source);
    if (compile(core, plan) < 0)
        Py_CLEAR(plan);
    return (PyObject *)plan;
}
