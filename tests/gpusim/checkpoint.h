/* The part of libcuda that checkpoints processes, and what becomes of their calls meanwhile. */
#include <linux/futex.h>
#include <signal.h>
#include <sys/syscall.h>

static Checkpoint *own; /* this process's, from cuInit on */

static Checkpoint *map_checkpoint(int dir, int pid, int flags) {
    int fd = open_checkpoint(dir, pid, O_RDWR | flags);
    if (fd < 0) return NULL;
    void *at = ftruncate(fd, sizeof *own) ? MAP_FAILED : mmap(NULL, sizeof *own, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    return at == MAP_FAILED ? NULL : at;
}

static void start_running(int dir) {
    if (!(own = map_checkpoint(dir, getpid(), O_CREAT))) perror("gpusim: cannot write to GPUSIM_DIR"), abort();
    *own = (Checkpoint){start_time(getpid()), RUNNING};
}

/* Sleeps while the process is locked, as if on the mutex of its context with this number. */
static void wait_for_unlock(int context) {
    while (own->closed[context]) syscall(SYS_futex, &own->closed[context], FUTEX_WAIT, 1, NULL);
}

/* Acts as a read of a page that the checkpoint has unmapped: it is tried again when a handler
   returns, and kills a thread that blocks or ignores the signal. */
static void fault_until_restored(void) {
    while (own->state >= CHECKPOINTED) {
        struct sigaction action;
        sigset_t blocked;
        sigaction(SIGSEGV, NULL, &action);
        sigprocmask(SIG_BLOCK, NULL, &blocked);
        if (action.sa_handler == SIG_IGN || sigismember(&blocked, SIGSEGV)) *(volatile int *)NULL = 0;
        raise(SIGSEGV);
    }
}

/* Each step gets the ledger, locked, and the process. */
typedef int Step(int dir, int pid, Checkpoint *c, int *out);
#define NEED_STATE(wanted) if (c->state != wanted) return ILLEGAL_STATE

static int on_any_card(int dir, int pid, int (*test)(int dir, Card *, Usage *)) {
    Usage u;
    for (Card *c = cards; c < cards + n_cards; c++)
        for (int k = -1; k < c->n_slices; k++) {
            Card *card = k < 0 ? c : &c->slices[k];
            if (ledger_entry(dir, card, pid, &u) && test(dir, card, &u)) return 1;
        }
    return 0;
}

static int cannot_move(int dir, Card *card, Usage *u) { return card->parent || u->managed; }
static int lacks_room(int dir, Card *card, Usage *u) { return u->context + u->device > ledger_free(dir, card); }

static int set_closed(Checkpoint *c, int closed) {
    c->state = closed ? LOCKED : RUNNING;
    for (int i = 0; i < MAX_CARDS * MAX_SLICES; i++) {
        c->closed[i] = closed;
        if (!closed) syscall(SYS_futex, &c->closed[i], FUTEX_WAKE, INT32_MAX);
    }
    return OK;
}

static int get_state(int dir, int pid, Checkpoint *c, int *out) { *out = c->state; return OK; }
static int lock(int dir, int pid, Checkpoint *c, int *out) { NEED_STATE(RUNNING); return set_closed(c, 1); }
static int unlock(int dir, int pid, Checkpoint *c, int *out) { NEED_STATE(LOCKED); return set_closed(c, 0); }

static int checkpoint(int dir, int pid, Checkpoint *c, int *out) {
    NEED_STATE(LOCKED);
    if (on_any_card(dir, pid, cannot_move)) return NOT_SUPPORTED;
    c->state = fault("ruin", -1) ? FAILED : CHECKPOINTED;
    return c->state == FAILED ? OPERATING_SYSTEM : OK;
}

static int restore(int dir, int pid, Checkpoint *c, int *out) {
    if (c->state == FAILED) return OPERATING_SYSTEM;
    NEED_STATE(CHECKPOINTED);
    c->state = on_any_card(dir, pid, lacks_room) ? FAILED : LOCKED;
    return c->state == FAILED ? OUT_OF_MEMORY : OK;
}

/* Appends "pid function number" to a file in the ledger. */
static void note(const char *file, int pid, const char *function, int number) {
    int dir = ledger_lock(), fd = openat(dir, file, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
    dprintf(fd, "%d %s %d\n", pid, function, number);
    close(fd);
    ledger_unlock(dir);
}

/* Waits for as long as a test has the function paused, and tells the test so. */
static void wait_while_paused(const char *when, const char *function, int pid) {
    char key[64];
    snprintf(key, sizeof key, "%s:%s", when, function);
    if (fault(key, -1)) note("paused", pid, function, getpid());
    while (fault(key, -1)) usleep(5000);
}

static int take_step(const char *function, Step *step, int pid, int *out) {
    wait_while_paused("before", function, pid);
    int result = driver_version() < CHECKPOINT_DRIVER ? NOT_SUPPORTED : fault(function, -1);
    if (!result) {
        int dir = ledger_lock();
        Checkpoint *c = map_checkpoint(dir, pid, 0);
        result = c && c->start == start_time(pid) ? step(dir, pid, c, out) : NOT_INITIALIZED;
        if (c) munmap(c, sizeof *c);
        ledger_unlock(dir);
    }
    if (step != get_state) note("calls", pid, function, result);
    wait_while_paused("during", function, pid);
    return result;
}

#define STEP(name, step) QUERY(name, (int pid, int *out), return take_step(#name, step, pid, out))
STEP(cuCheckpointProcessGetState, get_state) STEP(cuCheckpointProcessLock, lock)
STEP(cuCheckpointProcessCheckpoint, checkpoint) STEP(cuCheckpointProcessRestore, restore)
STEP(cuCheckpointProcessUnlock, unlock)
