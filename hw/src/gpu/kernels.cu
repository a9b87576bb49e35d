// gdrkit's own kernels. `ci/build-ptx` compiles this file to kernels.ptx, which is what runs.
// It needs no CUDA header. Bulk kernels move 16 bytes a thread, whatever their operands' alignment.

#define KERNEL extern "C" __attribute__((global)) void
#define DEVICE __attribute__((device, always_inline)) inline
#define SHARED __attribute__((shared))
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("nounroll")

typedef signed char i8;
typedef unsigned char u8;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;
typedef u32 Vector __attribute__((ext_vector_type(4)));

// These agree with kernels.rs.
enum { THREADS = 256, MAX_TILE_BYTES = 1024 };
enum Op : u32 { SUM, PROD, MIN, MAX };
enum Condition : u32 { AT_LEAST, EQUAL, AND, NOR };

DEVICE u32 thread_in_block() { return __nvvm_read_ptx_sreg_tid_x(); }
DEVICE u64 thread_in_grid() { return u64(__nvvm_read_ptx_sreg_ctaid_x()) * THREADS + thread_in_block(); }
DEVICE u64 threads_in_grid() { return u64(__nvvm_read_ptx_sreg_nctaid_x()) * THREADS; }
DEVICE u64 min(u64 a, u64 b) { return a < b ? a : b; }
template <class To, class From> DEVICE To bits(From value) { return __builtin_bit_cast(To, value); }

// The 16 bytes that start `skip` bytes into `words`. Unless `skip` is 0, it reads a fifth word.
DEVICE Vector shifted(const u32* words, u32 skip) {
    u32 word[5] = {words[0], words[1], words[2], words[3], skip ? words[4] : 0};
    Vector vector;
    UNROLL for (int i = 0; i < 4; i++) vector[i] = __nvvm_prmt(word[i], word[i + 1], 0x3210 + 0x1111 * skip);
    return vector;
}

// The 16 bytes at any address. Off a word boundary, it also reads up to 3 bytes on each side.
DEVICE Vector load(const u8* at) {
    u32 skip = u64(at) % 4;
    return u64(at) % 16 ? shifted((const u32*)(at - skip), skip) : *(const Vector*)at;
}

// One aligned store. Left to itself, the compiler splits a vector of narrow elements into several.
DEVICE void store(u8* at, Vector v) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(at), "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]));
}

// A range, split into whole aligned vectors and the bytes at its two edges.
struct Split {
    u64 head, vectors, edge_bytes;

    // With `margin`, a vector's worth stays at each edge, for `load` to read into.
    DEVICE Split(const u8* start, u64 len, bool margin) {
        u64 spare = margin ? 16 : 0;
        head = min(-u64(start) % 16 + spare, len);
        vectors = (len - min(head + spare, len)) / 16;
        edge_bytes = len - 16 * vectors;
    }

    DEVICE u64 edge_offset(u64 byte) const { return byte < head ? byte : byte + 16 * vectors; }
};

DEVICE bool words_differ(const u8* a, const u8* b) { return (u64(a) ^ u64(b)) % 4; }

KERNEL copy(u8* target, const u8* source, u64 len) {
    Split split(target, len, words_differ(target, source));
    u64 thread = thread_in_grid(), at = split.head + 16 * thread;
    if (thread < split.vectors) store(target + at, load(source + at));
    if (thread < split.edge_bytes) target[split.edge_offset(thread)] = source[split.edge_offset(thread)];
}

// ---- Patterns ----

// The start of a pattern: one period, and enough beyond it for a vector to start at any phase.
enum { TILE_WORDS = MAX_TILE_BYTES / 4 + 4 };
struct Tile { u32 words[TILE_WORDS]; };

DEVICE const u32* share(const Tile& tile, u32 period) {
    static SHARED u32 words[TILE_WORDS];
    NO_UNROLL for (u32 i = thread_in_block(); i < (period + 3) / 4 + 4; i += THREADS) words[i] = tile.words[i];
    __syncthreads();
    return words;
}

// Calls `visit(offset, the pattern's bytes there)` for this thread's share of `count` vectors.
template <class Visit> DEVICE void each_vector(const u32* tile, u32 period, u64 first, u64 count, Visit visit) {
    u32 phase = u32(first + 16 * thread_in_grid()) % period, step = u32(16 * threads_in_grid()) % period;
    NO_UNROLL for (u64 i = thread_in_grid(); i < count; i += threads_in_grid()) {
        visit(first + 16 * i, shifted(tile + phase / 4, phase % 4));
        phase += step;
        if (phase >= period) phase -= period;
    }
}

KERNEL fill(u8* target, u64 len, u32 period, Tile start) {
    const u32* tile = share(start, period);
    Split split(target, len, false);
    each_vector(tile, period, split.head, split.vectors, [&](u64 at, Vector bytes) { store(target + at, bytes); });
    if (thread_in_grid() < split.edge_bytes) {
        u64 at = split.edge_offset(thread_in_grid());
        target[at] = ((const u8*)tile)[at % period];
    }
}

DEVICE u32 nonzero_elements(Vector vector, u32 element_bytes) {
    if (element_bytes == 8) return ((vector[0] | vector[1]) != 0) + ((vector[2] | vector[3]) != 0);
    // Adding all but the top bit of an element carries into that bit unless they are zero.
    u32 low = element_bytes == 1 ? 0x7f7f7f7f : element_bytes == 2 ? 0x7fff7fff : 0x7fffffff, count = 0;
    UNROLL for (int i = 0; i < 4; i++) count += __builtin_popcount((((vector[i] & low) + low) | vector[i]) & ~low);
    return count;
}

KERNEL compare(const u8* actual, u64 len, u32 element_bytes, u64* mismatches, u32 period, Tile start) {
    static SHARED u64 in_block;
    if (thread_in_block() == 0) in_block = 0;
    const u32* tile = share(start, period);
    u64 count = 0;
    // Elements count from `actual`, so vectors do too, and the first and last go byte by byte.
    each_vector(tile, period, 0, (len + 15) / 16, [&](u64 at, Vector expected) {
        Vector difference = 0;
        if (at > 0 && at + 20 <= len) {
            difference = load(actual + at) ^ expected;
        } else {
            UNROLL for (int i = 0; i < 16; i++) {
                if (at + i < len) difference[i / 4] |= u32(actual[at + i] ^ u8(expected[i / 4] >> i % 4 * 8)) << i % 4 * 8;
            }
        }
        count += nonzero_elements(difference, element_bytes);
    });
    if (count) __nvvm_atom_add_gen_ll((i64*)&in_block, count);
    __syncthreads();
    if (thread_in_block() == 0 && in_block) __nvvm_atom_add_gen_ll((i64*)mismatches, in_block);
}

// ---- Reduction: the same arithmetic as core/src/reduce.rs ----

// An element type says how it is stored, and the wide form that it is combined in.
template <class Narrow, class Unsigned> struct Integer {
    typedef Narrow Stored;
    typedef Narrow Wide;
    static DEVICE Wide widen(Stored value) { return value; }
    static DEVICE Stored narrow(Wide value) { return value; }
    static DEVICE Wide sum(Wide a, Wide b) { return Unsigned(a) + Unsigned(b); }
    static DEVICE Wide product(Wide a, Wide b) { return Unsigned(a) * Unsigned(b); }
    static DEVICE Wide divide(Wide a, u32 by) { return a < 0 ? -(-Unsigned(a) / by) : Unsigned(a) / by; }
};

template <class Real> struct Float {
    typedef Real Stored;
    typedef Real Wide;
    static DEVICE Wide widen(Stored value) { return value; }
    static DEVICE Stored narrow(Wide value) { return value; }
    static DEVICE Wide sum(Wide a, Wide b) { return a + b; }
    static DEVICE Wide product(Wide a, Wide b) { return a * b; }
    static DEVICE Wide divide(Wide a, u32 by) { return a / Wide(by); }
};

struct Half : Float<float> {
    typedef u16 Stored;
    static DEVICE float widen(u16 half) {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
        return value;
    }
    static DEVICE u16 narrow(float value) {
        u16 half;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
        return half;
    }
};

// Older GPUs have no instruction for this type, so it is rounded to the nearest even by hand.
struct BrainFloat : Float<float> {
    typedef u16 Stored;
    static DEVICE float widen(u16 half) { return bits<float>(u32(half) << 16); }
    static DEVICE u16 narrow(float value) {
        u32 word = bits<u32>(value);
        return value != value ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
    }
};

template <class Type, int N> struct Elements {
    typename Type::Stored at[N];

    DEVICE Elements combined(Elements other, Op op, u32 divisor) const {
        typename Type::Wide a[N], b[N];
        UNROLL for (int i = 0; i < N; i++) a[i] = Type::widen(at[i]), b[i] = Type::widen(other.at[i]);
        if (op == SUM) {
            UNROLL for (int i = 0; i < N; i++) a[i] = Type::sum(a[i], b[i]);
        } else if (op == PROD) {
            UNROLL for (int i = 0; i < N; i++) a[i] = Type::product(a[i], b[i]);
        } else if (op == MIN) {
            UNROLL for (int i = 0; i < N; i++) a[i] = b[i] < a[i] || a[i] != a[i] ? b[i] : a[i];
        } else {
            UNROLL for (int i = 0; i < N; i++) a[i] = b[i] > a[i] || a[i] != a[i] ? b[i] : a[i];
        }
        if (divisor > 1) {
            UNROLL for (int i = 0; i < N; i++) a[i] = Type::divide(a[i], divisor);
        }
        UNROLL for (int i = 0; i < N; i++) other.at[i] = Type::narrow(a[i]);
        return other;
    }
};

template <class Type> DEVICE void reduce(u8* target, const u8* left, const u8* right, u64 len, Op op, u32 divisor) {
    typedef Elements<Type, 1> One;
    typedef Elements<Type, 16 / sizeof(One)> Many;
    Split split(target, len, words_differ(target, left) || words_differ(target, right));
    u64 thread = thread_in_grid();
    if (thread < split.vectors) {
        u64 at = split.head + 16 * thread;
        Vector a = load(left + at), b = load(right + at);
        store(target + at, bits<Vector>(bits<Many>(a).combined(bits<Many>(b), op, divisor)));
    }
    if (thread < split.edge_bytes / sizeof(One)) {
        u64 at = split.edge_offset(thread * sizeof(One));
        *(One*)(target + at) = ((const One*)(left + at))->combined(*(const One*)(right + at), op, divisor);
    }
}

#define REDUCE(name, ...) \
    KERNEL reduce_##name(u8* target, const u8* left, const u8* right, u64 len, Op op, u32 divisor) { \
        reduce<__VA_ARGS__>(target, left, right, len, op, divisor); \
    }

REDUCE(int8, Integer<i8, u32>)
REDUCE(uint8, Integer<u8, u32>)
REDUCE(int32, Integer<i32, u32>)
REDUCE(uint32, Integer<u32, u32>)
REDUCE(int64, Integer<i64, u64>)
REDUCE(uint64, Integer<u64, u64>)
REDUCE(half, Half)
REDUCE(bfloat16, BrainFloat)
REDUCE(float, Float<float>)
REDUCE(double, Float<double>)

// ---- One thread each ----

DEVICE bool is_met(u64 word, Condition condition, u64 value) {
    switch (condition) {
    case AT_LEAST: return i64(word - value) >= 0;
    case EQUAL: return word == value;
    case AND: return word & value;
    default: return ~(word | value);
    }
}

KERNEL wait_flag(const volatile u64* flag, Condition condition, u64 value) {
    while (!is_met(*flag, condition, value)) {}
    __nvvm_membar_sys();
}

KERNEL set_flag(volatile u64* flag, u64 value) {
    __nvvm_membar_sys();
    *flag = value;
}

DEVICE u64 now_ns() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

KERNEL busy(u64 duration_ns) {
    for (u64 start = now_ns(); now_ns() - start < duration_ns;) {}
}
