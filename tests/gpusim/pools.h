/* The part of libcuda that has memory pools. A pool's allocations lie end to end, so it never fragments. */
#define CHUNK (32 * MIB)
#define BOUNDED_POOL_DRIVER 535 /* an older one ignores maxSize */

typedef struct Pool { Device *device; uint64_t limit, threshold, used, reserved; struct Pool *next; } Pool;
typedef struct Piece { void *at; size_t size; Pool *pool; struct Piece *next; } Piece;
typedef struct { int type, handle_types, location_type, device; void *security; size_t max_size; } PoolProperties;

static Pool *pools, default_pools[MAX_CARDS * MAX_SLICES]; /* like the pieces, guarded by the ledger lock */
static Piece *pieces;

static uint64_t in_chunks(uint64_t size) { return (size + CHUNK - 1) / CHUNK * CHUNK; }

static void reserve(int dir, Pool *p, uint64_t size) {
    if (size == p->reserved) return;
    p->device->usage.device += size - p->reserved;
    p->reserved = size;
    ledger_write(dir, p->device->card, &p->device->usage);
}

static void shrink(int dir, Pool *p, uint64_t keep) {
    if (p->reserved > keep) reserve(dir, p, in_chunks(p->used > keep ? p->used : keep));
}

/* What every synchronisation does. */
static void release_beyond_thresholds(void) {
    if (!pools) return;
    int dir = ledger_lock();
    for (Pool *p = pools; p; p = p->next) shrink(dir, p, p->threshold);
    ledger_unlock(dir);
}

static Pool *add_pool(Pool *p, int device, uint64_t limit) {
    int dir = ledger_lock();
    if (!p->device) *p = (Pool){&devices[device], in_chunks(limit), .next = pools}, pools = p;
    ledger_unlock(dir);
    return p;
}

static int allocate_from(Pool *p, void **out, size_t size) {
    if (!p->device) return INVALID_VALUE; /* it has been destroyed */
    if (!size) return *out = NULL, OK;
    int dir = ledger_lock();
    uint64_t needed = in_chunks(p->used + size);
    int fits = needed <= p->reserved ||
               ((!p->limit || needed <= p->limit) && needed - p->reserved <= ledger_free(dir, p->device->card));
    if (fits && (fits = (*out = pages(size)) != NULL)) {
        Piece *piece = malloc(sizeof *piece);
        *piece = (Piece){*out, size, p, pieces};
        pieces = piece;
        p->used += size;
        if (needed > p->reserved) reserve(dir, p, needed);
    }
    ledger_unlock(dir);
    return fits ? OK : OUT_OF_MEMORY;
}

static int free_piece(void *at) {
    int dir = ledger_lock();
    Piece **link = &pieces, *piece;
    while ((piece = *link) && piece->at != at) link = &piece->next;
    if (piece) *link = piece->next, piece->pool->used -= piece->size, munmap(at, piece->size), free(piece);
    ledger_unlock(dir);
    return piece ? OK : INVALID_VALUE;
}

static int destroy_pool(Pool *p) {
    if (p->used) fputs("gpusim: a pool is destroyed while it is in use\n", stderr), abort();
    int dir = ledger_lock();
    Pool **link = &pools;
    while (*link != p) link = &(*link)->next;
    reserve(dir, p, 0);
    *link = p->next, p->device = NULL;
    ledger_unlock(dir);
    return OK;
}

API(cuDeviceGetDefaultMemPool, (Pool **out, int d), NEED_DEVICE(d); *out = add_pool(&default_pools[d], d, 0))
API(cuMemPoolCreate, (Pool **out, PoolProperties *p), NEED_DEVICE(p->device);
    if (fault("cuMemPoolCreate", -1)) return fault("cuMemPoolCreate", -1);
    *out = add_pool(calloc(1, sizeof(Pool)), p->device, driver_version() < BOUNDED_POOL_DRIVER ? 0 : p->max_size))
API(cuMemPoolDestroy, (Pool *p), return destroy_pool(p))
API(cuMemPoolSetAttribute, (Pool *p, int which, uint64_t *value), if (which == 4) p->threshold = *value)
API(cuMemPoolGetAttribute, (Pool *p, int which, uint64_t *value),
    *value = which == 4 ? p->threshold : which <= 6 ? p->reserved : p->used)
API(cuMemPoolTrimTo, (Pool *p, size_t keep), int dir = ledger_lock(); shrink(dir, p, keep); ledger_unlock(dir))
API(cuMemAllocFromPoolAsync, (void **out, size_t n, Pool *p), return allocate_from(p, out, n))
API(cuMemFreeAsync, (void *at), return free_piece(at))
