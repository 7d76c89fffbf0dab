// The stand-in for cuBLASLt: cublasLtMatmul on 8-bit factors, with the rules of NVIDIA's manual.
//
// Its heuristic does the worst that the preferences allow: the algorithm needs all the workspace
// and all the alignment that they promise, and splits its sums in any way that they permit.

#include <algorithm>
#include <cstring>
#include <map>

#include "products.h"

using namespace standin;
using namespace standin::blas;

namespace {

// As in `cublasLt.h`.
enum Attribute { TRANS_A = 3, TRANS_B = 4, A_SCALE = 17, B_SCALE = 18, FAST_SUMS = 25 };
enum Wish { WORKSPACE = 1, REDUCTIONS = 3, ALIGN_A = 5, ALIGN_B = 6, ALIGN_C = 7, ALIGN_D = 8 };
enum Reduction { IN_PLACE = 1, IN_COMPUTE_TYPE = 2, IN_OUTPUT_TYPE = 4 };
// Of the pointers, columns and leading dimensions of an 8-bit product, and of its scales.
constexpr size_t ALIGNMENT = 16;
// Far more than a bounded cache of algorithms holds.
constexpr long MAX_LAYOUTS = 4096;

struct Handle {
    Gpu* gpu;
};

// The attributes of an object, each with the size of its type and its default.
struct Attributes {
    struct Value {
        size_t bytes;
        uint64_t bits;
    };
    std::map<int, Value> values;

    uint64_t operator[](int key) const { return values.at(key).bits; }

    Status set(int key, const void* from, size_t bytes) {
        const auto found = values.find(key);
        if (found == values.end()) fault("attribute %d of cuBLASLt is not emulated", key);
        if (!from || bytes != found->second.bytes) return INVALID_VALUE;
        memcpy(&found->second.bits, from, bytes);
        return SUCCESS;
    }
};

struct Description {
    int compute, scalars;
    Attributes attributes = {{{TRANS_A, {4, PLAIN}},
                              {TRANS_B, {4, PLAIN}},
                              {A_SCALE, {8, 0}},
                              {B_SCALE, {8, 0}},
                              {FAST_SUMS, {1, 0}}}};
};

struct Preference {
    Attributes wishes = {{{WORKSPACE, {8, 0}},
                          {REDUCTIONS, {4, IN_PLACE | IN_COMPUTE_TYPE | IN_OUTPUT_TYPE}},
                          {ALIGN_A, {4, 256}},
                          {ALIGN_B, {4, 256}},
                          {ALIGN_C, {4, 256}},
                          {ALIGN_D, {4, 256}}}};
};

// A layout is a matrix that does not start anywhere yet.
using Layout = Stored;
long live_layouts = 0;

struct Algorithm {
    uint64_t problem, workspace, reductions, alignments[4], unused;
};

struct Suggestion {
    Algorithm algorithm;
    size_t workspace;
    Status state;
    float waves;
    int reserved[4];
};
static_assert(sizeof(Suggestion) == 96, "cublasLtMatmulHeuristicResult_t");

struct Problem {
    const Description* description;
    const Layout *a, *b, *c, *d;

    Factor factor(const Layout* layout, Address start, Attribute turn, Attribute scale) const {
        Stored stored = *layout;
        stored.start = start;
        return {stored, description->attributes[turn] != PLAIN, description->attributes[scale]};
    }
    Factor left(Address start = 0) const { return factor(a, start, TRANS_A, A_SCALE); }
    Factor right(Address start = 0) const { return factor(b, start, TRANS_B, B_SCALE); }

    // The rows of the manual's table for 8-bit factors whose output is wider than they are.
    bool has_supported_types() const {
        const bool factors = (a->type == E4M3 && (b->type == E4M3 || b->type == E5M2)) ||
                             (a->type == E5M2 && b->type == E4M3);
        const bool output =
            c->type == d->type && (d->type == BF16 || d->type == F16 || d->type == F32);
        return factors && output && description->compute == COMPUTE_F32 &&
               description->scalars == F32;
    }

    Status check() const {
        if (!description || !a || !b || !c || !d) return INVALID_VALUE;
        if (left().cols() != right().rows()) return INVALID_VALUE;
        for (const Layout* out : {c, d}) {
            if (out->rows != left().rows() || out->cols != right().cols()) return INVALID_VALUE;
        }
        for (const Layout* layout : {a, b, c, d}) {
            if (layout->leading < layout->rows || layout->leading > INT32_MAX) return INVALID_VALUE;
        }
        if (settings().capability < 89 || !has_supported_types()) return NOT_SUPPORTED;
        if (description->attributes[TRANS_A] != TRANSPOSED || right().transposed)
            return NOT_SUPPORTED;
        for (const Layout* layout : {a, b, c, d}) {
            if ((layout->rows | layout->leading) * layout->element_bytes() % ALIGNMENT != 0)
                return NOT_SUPPORTED;
        }
        return SUCCESS;
    }

    uint64_t digest() const {
        uint64_t digest = 0;
        for (const Layout* it : {a, b, c, d}) {
            for (const size_t part : {size_t(it->type), it->rows, it->cols, it->leading})
                digest = digest * 1000003 + part;
        }
        return digest;
    }
};

}  // namespace

EXPORT Status cublasLtGetProperty(int part, int* value) {
    const long version = settings().cublas_lt_version;
    *value = part == 0 ? version / 10000 : part == 1 ? version / 100 % 100 : version % 100;
    return SUCCESS;
}

EXPORT Status cublasLtCreate(Handle** handle) {
    const auto lock = lock_world();
    if (!current_gpu() || current_gpu()->lost) return NOT_INITIALIZED;
    *handle = new Handle{current_gpu()};
    return SUCCESS;
}

EXPORT Status cublasLtDestroy(Handle* handle) {
    return with(handle, [&] {
        delete handle;
        return SUCCESS;
    });
}

EXPORT Status cublasLtMatmulDescCreate(Description** description, int compute, int scalars) {
    *description = new Description{compute, scalars};
    return SUCCESS;
}

EXPORT Status cublasLtMatmulDescSetAttribute(Description* description, int key, const void* from,
                                             size_t bytes) {
    return description->attributes.set(key, from, bytes);
}

EXPORT Status cublasLtMatmulDescDestroy(Description* description) {
    delete description;
    return SUCCESS;
}

EXPORT Status cublasLtMatrixLayoutCreate(Layout** layout, int type, uint64_t rows, uint64_t cols,
                                         int64_t leading) {
    const auto lock = lock_world();
    if (++live_layouts > MAX_LAYOUTS * settings().gpus) fault("cuBLASLt's layouts pile up");
    *layout = new Layout{0, type, rows, cols, size_t(leading)};
    return SUCCESS;
}

EXPORT Status cublasLtMatrixLayoutDestroy(Layout* layout) {
    const auto lock = lock_world();
    live_layouts--;
    delete layout;
    return SUCCESS;
}

EXPORT Status cublasLtMatmulPreferenceCreate(Preference** preference) {
    *preference = new Preference;
    return SUCCESS;
}

EXPORT Status cublasLtMatmulPreferenceSetAttribute(Preference* preference, int key,
                                                   const void* from, size_t bytes) {
    return preference->wishes.set(key, from, bytes);
}

EXPORT Status cublasLtMatmulPreferenceDestroy(Preference* preference) {
    delete preference;
    return SUCCESS;
}

EXPORT Status cublasLtMatmulAlgoGetHeuristic(Handle* handle, const Description* description,
                                             const Layout* a, const Layout* b, const Layout* c,
                                             const Layout* d, const Preference* preference,
                                             int wanted, Suggestion* suggestions, int* count) {
    return with(handle, [&] {
        if (wanted <= 0 || !preference || !suggestions || !count) return INVALID_VALUE;
        *count = 0;
        const Problem problem = {description, a, b, c, d};
        if (const Status status = problem.check()) return status;
        const Attributes& wishes = preference->wishes;
        const Algorithm algorithm = {
            problem.digest(),
            wishes[WORKSPACE],
            wishes[REDUCTIONS],
            {wishes[ALIGN_A], wishes[ALIGN_B], wishes[ALIGN_C], wishes[ALIGN_D]},
            0};
        if (std::ranges::min(algorithm.alignments) < ALIGNMENT) return NOT_SUPPORTED;
        note("search %d", handle->gpu->ordinal);
        suggestions[(*count)++] = {algorithm, algorithm.workspace, SUCCESS, 1.0f, {}};
        return SUCCESS;
    });
}

EXPORT Status cublasLtMatmul(Handle* handle, const Description* description, const float* alpha,
                             Address a_start, const Layout* a, Address b_start, const Layout* b,
                             const float* beta, Address c_start, const Layout* c, Address d_start,
                             const Layout* d, const Algorithm* algorithm, Address workspace,
                             size_t workspace_bytes, Stream* stream) {
    return with(handle, [&] {
        const Problem problem = {description, a, b, c, d};
        if (const Status status = problem.check()) return status;
        if (!alpha || !beta || workspace % WORKSPACE_ALIGNMENT != 0) return INVALID_VALUE;
        if (c_start == d_start && c->leading != d->leading) return INVALID_VALUE;
        if (c_start != d_start) fault("a product whose C is not its D is not emulated");
        if (!algorithm || algorithm->problem != problem.digest())
            fault("a product has no algorithm that was chosen for its shapes");
        if (workspace_bytes < algorithm->workspace) return INVALID_VALUE;
        const Address starts[] = {a_start, b_start, c_start, d_start};
        for (int i = 0; i < 4; i++) {
            if (starts[i] % ALIGNMENT != 0) return NOT_SUPPORTED;
            if (starts[i] % algorithm->alignments[i] != 0)
                fault("a product's operand is less aligned than the heuristic was told");
        }
        const Factor left = problem.left(a_start), right = problem.right(b_start);
        if ((left.scale | right.scale) % ALIGNMENT != 0) return NOT_SUPPORTED;

        if (!stream || stream->gpu != handle->gpu)
            fault("cuBLASLt gets the default stream, or another GPU's");
        if (!workspace) fault("a product has no workspace of its own");
        if (!is_allocated(handle->gpu->ordinal, workspace, workspace_bytes))
            fault("a workspace is smaller than cuBLASLt is told");
        if (algorithm->reductions & ~IN_COMPUTE_TYPE)
            fault("a product may sum in its output's type");
        if (description->attributes[FAST_SUMS]) fault("a product's sums are never moved to f32");
        Stored out = *d;
        out.start = d_start;
        return queue_product(stream, {out, left, right, COMPUTE_F32, *alpha, *beta, workspace});
    });
}
