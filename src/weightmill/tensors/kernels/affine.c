#include "avx2.h"

#define LARGEST_GROUP 128
#define LEAST_STEP 1e-7f

struct job {
    enum kind kind; /* Of the values, the scales and the biases. */
    const byte *values;
    byte *weight, *scales, *biases;
    int bits;
    size_t group;
    int32_t peak; /* The largest magnitude of a value. */
    bool overflowed;
};

/* A float with its magnitude inverted when it is negative orders as an integer does, with NaN beyond
 * infinity. Doing the same again undoes it. */
INLINE int32_t ordered(int32_t bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

INLINE float from_ordered(int32_t key) { return float_of((uint32_t)ordered(key)); }

INLINE void portable(enum kind kind, struct job *job, size_t index) {
    const size_t group = job->group, bits = (size_t)job->bits;
    float values[LARGEST_GROUP];
    int32_t least = INT32_MAX, most = INT32_MIN;
    for (size_t i = 0; i < group; i++) {
        values[i] = load(kind, job->values, index * group + i);
        int32_t key = ordered((int32_t)bits_of(values[i]));
        least = key < least ? key : least;
        most = key > most ? key : most;
    }
    float low = from_ordered(least), high = from_ordered(most), top = (float)((1 << bits) - 1);
    job->peak = larger(job->peak, larger(magnitude_of(low), magnitude_of(high)));
    if (job->peak >= INFINITE) return;

    float step = (high - low) / top;
    if (step < LEAST_STEP) step = LEAST_STEP;
    bool from_low = fabsf(low) > fabsf(high);
    float edge = from_low ? low : high;
    step = copysignf(step, from_low ? 1.0f : -1.0f);
    float zero = rintf(edge / step);
    if (isinf(step) || isinf(zero)) {
        job->overflowed = true;
        return;
    }
    float scale = zero != 0 ? edge / zero : step, bias = zero != 0 ? edge : 0;
    store(kind, job->scales, index, scale);
    store(kind, job->biases, index, bias);

    byte codes[LARGEST_GROUP];
    for (size_t i = 0; i < group; i++) {
        float code = (values[i] - bias) / scale;
        code = code > 0 ? code : 0;
        codes[i] = (byte)(int32_t)nearest(code < top ? code : top);
    }
    /* Eight codes close ranks in pairs, fours and eights, and then fill `bits` bytes. */
    byte stream[LARGEST_GROUP + 8];
    for (size_t i = 0; i < group / 8; i++) {
        uint64_t word;
        memcpy(&word, codes + 8 * i, 8);
        word = (word & 0x00ff00ff00ff00ff) | (word & 0xff00ff00ff00ff00) >> (8 - bits);
        word = (word & 0x0000ffff0000ffff) | (word & 0xffff0000ffff0000) >> (16 - 2 * bits);
        word = (word & 0x00000000ffffffff) | (word & 0xffffffff00000000) >> (32 - 4 * bits);
        memcpy(stream + i * bits, &word, 8);
    }
    memcpy(job->weight + index * group / 8 * bits, stream, group / 8 * bits);
}

#ifdef AVX2
AVX2 INLINE __m256i ordered16(__m256i bits) {
    return _mm256_xor_si256(bits, _mm256_srli_epi16(_mm256_srai_epi16(bits, 15), 1));
}

/* The values whose keys are the upper halves of the lanes. */
AVX2 INLINE __m256 from_ordered8(__m256i keys) {
    return _mm256_castsi256_ps(_mm256_and_si256(ordered16(keys), _mm256_set1_epi32(-0x10000)));
}

AVX2 INLINE void extremes_bf16(size_t group, const byte *values, __m256 *low, __m256 *high) {
    const __m256i ones = _mm256_set1_epi32(-1);
    __m256i lows[8], highs[8];
    for (size_t i = 0; i < 8; i++, values += 2 * group) {
        __m256i least = ordered16(load32(values)), most = least;
        for (size_t j = 16; j < group; j += 16) {
            __m256i keys = ordered16(load32(values + 2 * j));
            least = _mm256_min_epi16(least, keys);
            most = _mm256_max_epi16(most, keys);
        }
        /* Inverted, the least is the largest. */
        lows[i] = _mm256_xor_si256(_mm256_min_epi16(least, _mm256_slli_epi32(least, 16)), ones);
        highs[i] = _mm256_max_epi16(most, _mm256_slli_epi32(most, 16));
    }
    *low = from_ordered8(_mm256_xor_si256(largest_of_each(lows), ones));
    *high = from_ordered8(largest_of_each(highs));
}

AVX2 INLINE __m256i ordered32(__m256i bits) {
    return _mm256_xor_si256(bits, _mm256_srli_epi32(_mm256_srai_epi32(bits, 31), 1));
}

AVX2 INLINE void extremes(enum kind kind, size_t group, const byte *values, __m256 *low, __m256 *high) {
    if (kind == BF16) {
        extremes_bf16(group, values, low, high);
        return;
    }
    const __m256i ones = _mm256_set1_epi32(-1);
    __m256i lows[8], highs[8];
    for (size_t i = 0; i < 8; i++) {
        __m256i least = _mm256_set1_epi32(INT32_MAX), most = _mm256_set1_epi32(INT32_MIN);
        for (size_t j = 0; j < group; j += 8) {
            __m256i keys = ordered32(_mm256_castps_si256(load8(kind, values, i * group + j)));
            least = _mm256_min_epi32(least, keys);
            most = _mm256_max_epi32(most, keys);
        }
        lows[i] = _mm256_xor_si256(least, ones);
        highs[i] = most;
    }
    *low = _mm256_castsi256_ps(ordered32(_mm256_xor_si256(largest_of_each(lows), ones)));
    *high = _mm256_castsi256_ps(ordered32(largest_of_each(highs)));
}

/* Writes the 4 * bits bytes of 32 codes, and up to 12 bytes of rubbish after them. */
AVX2 INLINE void pack(int bits, __m256i codes, __m256i gather, byte *out) {
    if (bits == 8) {
        store32(out, codes);
        return;
    }
    codes = _mm256_min_epu8(codes, _mm256_set1_epi8((char)((1 << bits) - 1)));
    codes = _mm256_maddubs_epi16(codes, _mm256_set1_epi16((short)(1 | 0x100 << bits)));
    codes = _mm256_madd_epi16(codes, _mm256_set1_epi32(1 | 0x10000 << 2 * bits));
    __m256i upper = _mm256_sllv_epi64(_mm256_srli_epi64(codes, 32), _mm256_set1_epi64x(4 * bits));
    codes = _mm256_or_si256(_mm256_and_si256(codes, _mm256_set1_epi64x(0xffffffff)), upper);
    codes = _mm256_shuffle_epi8(codes, gather);
    store16(out, _mm256_castsi256_si128(codes));
    store16(out + 2 * bits, _mm256_extracti128_si256(codes, 1));
}

AVX2 INLINE void wide(enum kind kind, size_t group, struct job *job, size_t groups) {
    const int bits = job->bits;
    const byte *values = job->values;
    byte *weight = job->weight, order[32];
    for (int i = 0; i < 32; i++) order[i] = (byte)(i % 16 < bits ? i % 16 : i % 16 + 8 - bits);
    const __m256i gather = load32(order);
    const __m256 top = _mm256_set1_ps((float)((1 << bits) - 1));
    __m256i peaks = _mm256_setzero_si256(), worst = peaks;

    for (size_t index = 0; index < groups; index += 8) {
        __m256 low, high;
        extremes(kind, group, values, &low, &high);
        peaks = _mm256_max_epi32(peaks, _mm256_max_epi32(magnitudes_of(low), magnitudes_of(high)));
        __m256 step = _mm256_div_ps(_mm256_sub_ps(high, low), top);
        step = _mm256_max_ps(step, _mm256_set1_ps(LEAST_STEP));
        __m256 from_low = _mm256_castsi256_ps(_mm256_cmpgt_epi32(magnitudes_of(low), magnitudes_of(high)));
        __m256 edge = _mm256_blendv_ps(high, low, from_low);
        step = _mm256_xor_ps(step, _mm256_andnot_ps(from_low, _mm256_set1_ps(-0.0f)));
        __m256 zero = _mm256_round_ps(_mm256_div_ps(edge, step), _MM_FROUND_TO_NEAREST_INT);
        worst = _mm256_max_epi32(worst, _mm256_max_epi32(magnitudes_of(step), magnitudes_of(zero)));
        __m256 adjusted = _mm256_cmp_ps(zero, _mm256_setzero_ps(), _CMP_NEQ_OQ);
        __m256 scale = _mm256_blendv_ps(step, _mm256_div_ps(edge, zero), adjusted);
        __m256 bias = _mm256_and_ps(edge, adjusted);
        float scales[8], biases[8];
        _mm256_storeu_ps(scales, scale);
        _mm256_storeu_ps(biases, bias);
        if (kind == BF16) {
            __m256i both = to_bf16x16(scale, bias);
            store16(job->scales + 2 * index, _mm256_castsi256_si128(both));
            store16(job->biases + 2 * index, _mm256_extracti128_si256(both, 1));
        } else {
            for (size_t i = 0; i < 8; i++) {
                store(kind, job->scales, index + i, scales[i]);
                store(kind, job->biases, index + i, biases[i]);
            }
        }

        for (size_t i = 0; i < 8 * group; i += 32, values += 32 * width_of(kind), weight += 4 * bits) {
            __m256i codes[4];
            for (size_t j = 0; j < 4; j++) {
                __m256 value = _mm256_sub_ps(load8(kind, values, 8 * j), _mm256_set1_ps(biases[i / group]));
                codes[j] = _mm256_cvtps_epi32(_mm256_div_ps(value, _mm256_set1_ps(scales[i / group])));
            }
            pack(bits, to_bytes(codes, false), gather, weight);
        }
    }
    job->peak = largest_lane(peaks);
    job->overflowed = largest_lane(worst) >= INFINITE;
}

AVX2 INLINE void wide_of_kind(enum kind kind, struct job *job, size_t groups) {
    if (job->group == 32) wide(kind, 32, job, groups);
    if (job->group == 64) wide(kind, 64, job, groups);
    if (job->group == 128) wide(kind, 128, job, groups);
}

AVX2 static void quantize_avx2(struct job *job, size_t groups) {
    if (job->kind == F32) wide_of_kind(F32, job, groups);
    if (job->kind == F16) wide_of_kind(F16, job, groups);
    if (job->kind == BF16) wide_of_kind(BF16, job, groups);
}
#endif

enum fault quantize_affine(enum kind kind, const byte *values, byte *weight, byte *scales, byte *biases,
                           size_t groups, int bits, size_t group) {
    struct job job = {kind, values, weight, scales, biases, bits, group, 0, false};
    size_t done = 0;
#ifdef AVX2
    /* Two groups are held back: they make room for the rubbish that `pack` writes. */
    if (use_avx2 && groups > 2) quantize_avx2(&job, done = (groups - 2) / 8 * 8);
#endif
    for (size_t index = done; index < groups; index++) {
        if (kind == F32) portable(F32, &job, index);
        if (kind == F16) portable(F16, &job, index);
        if (kind == BF16) portable(BF16, &job, index);
    }
    return job.peak >= INFINITE ? NOT_FINITE : job.overflowed ? TOO_LARGE : FINE;
}
