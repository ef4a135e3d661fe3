// A thin vector type over Highway, so that a kernel reads like its formula. Each SIMD target
// compiles this file into a namespace of its own.
//
// In hot loops, a struct of vectors that a call returns is not declared const: GCC would keep it on
// the stack. `-fdump-tree-sra-details` lists those as "a store to a read-only decl".
#pragma once

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <hwy/contrib/math/math-inl.h>

#include <array>

#include "core/operator.h"
#include "core/scalar.h"

namespace onnx_ext {
inline namespace ONNX_EXT_BACKEND {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr Backend kThisBackend = Backend::ONNX_EXT_BACKEND;

template <class A>
using Tag = hn::ScalableTag<A>;

template <class A>
constexpr int kLanes = hn::MaxLanes(Tag<A>());

template <class A>
struct Mask {
  hn::Mask<Tag<A>> raw;

  friend ONNX_EXT_INLINE Mask operator&&(Mask a, Mask b) { return {hn::And(a.raw, b.raw)}; }
  friend ONNX_EXT_INLINE Mask operator||(Mask a, Mask b) { return {hn::Or(a.raw, b.raw)}; }
  friend ONNX_EXT_INLINE Mask operator!(Mask a) { return {hn::Not(a.raw)}; }
  friend ONNX_EXT_INLINE bool all(Mask a) { return hn::AllTrue(Tag<A>(), a.raw); }
  friend ONNX_EXT_INLINE bool any(Mask a) { return !hn::AllFalse(Tag<A>(), a.raw); }
  friend ONNX_EXT_INLINE int64_t count_true(Mask a) { return hn::CountTrue(Tag<A>(), a.raw); }

  static ONNX_EXT_INLINE Mask first(int count) { return {hn::FirstN(Tag<A>(), count)}; }
};

template <class A>
struct Vec {
  using Raw = hn::Vec<Tag<A>>;
  using M = Mask<A>;
  Raw raw;

  Vec() = default;  // `= {}` does not zero the lanes on NEON
  ONNX_EXT_INLINE Vec(Raw lanes) : raw(lanes) {}
  ONNX_EXT_INLINE Vec(A scalar) : raw(hn::Set(Tag<A>(), scalar)) {}

  // 0, 1, 2, ...
  static ONNX_EXT_INLINE Vec iota() { return hn::Iota(Tag<A>(), 0); }

  friend ONNX_EXT_INLINE Vec operator+(Vec a, Vec b) { return hn::Add(a.raw, b.raw); }
  friend ONNX_EXT_INLINE Vec operator-(Vec a, Vec b) { return hn::Sub(a.raw, b.raw); }
  friend ONNX_EXT_INLINE Vec operator*(Vec a, Vec b) { return hn::Mul(a.raw, b.raw); }
  friend ONNX_EXT_INLINE Vec operator/(Vec a, Vec b) { return hn::Div(a.raw, b.raw); }
  friend ONNX_EXT_INLINE Vec operator-(Vec a) { return hn::Neg(a.raw); }
  ONNX_EXT_INLINE Vec& operator+=(Vec b) { return *this = *this + b; }
  ONNX_EXT_INLINE Vec& operator*=(Vec b) { return *this = *this * b; }

  friend ONNX_EXT_INLINE M operator<(Vec a, Vec b) { return {hn::Lt(a.raw, b.raw)}; }
  friend ONNX_EXT_INLINE M operator>(Vec a, Vec b) { return b < a; }
  friend ONNX_EXT_INLINE M operator<=(Vec a, Vec b) { return {hn::Le(a.raw, b.raw)}; }
  friend ONNX_EXT_INLINE M operator>=(Vec a, Vec b) { return b <= a; }
  friend ONNX_EXT_INLINE M operator==(Vec a, Vec b) { return {hn::Eq(a.raw, b.raw)}; }

  friend ONNX_EXT_INLINE Vec select(M m, Vec yes, Vec no) {
    return hn::IfThenElse(m.raw, yes.raw, no.raw);
  }
  friend ONNX_EXT_INLINE Vec add_where(M m, Vec a, Vec b) {
    return hn::MaskedAddOr(a.raw, m.raw, a.raw, b.raw);
  }
  // With a NaN argument, these two give either argument.
  friend ONNX_EXT_INLINE Vec min(Vec a, Vec b) { return hn::Min(a.raw, b.raw); }
  friend ONNX_EXT_INLINE Vec max(Vec a, Vec b) { return hn::Max(a.raw, b.raw); }

#if HWY_ARCH_X86  // whose min and max give their second argument, and so keep a NaN
  friend ONNX_EXT_INLINE Vec clamp(Vec x, Vec low, Vec high) { return min(high, max(low, x)); }
#endif

  // As unsigned integers, floats from +0 up keep their order, and all others come after them.
  friend ONNX_EXT_INLINE M lies_below(Vec a, Vec end) {
    const hn::RebindToUnsigned<Tag<A>> bits;
    return {hn::RebindMask(Tag<A>(), hn::Lt(hn::BitCast(bits, a.raw), hn::BitCast(bits, end.raw)))};
  }

  friend ONNX_EXT_INLINE Vec abs(Vec a) { return hn::Abs(a.raw); }
  friend ONNX_EXT_INLINE Vec copysign(Vec a, Vec sign) { return hn::CopySign(a.raw, sign.raw); }
  friend ONNX_EXT_INLINE Vec floor(Vec a) { return hn::Floor(a.raw); }
  friend ONNX_EXT_INLINE Vec rint(Vec a) { return hn::Round(a.raw); }
  friend ONNX_EXT_INLINE Vec sqrt(Vec a) { return hn::Sqrt(a.raw); }

  // For an argument above -1, or NaN, which Highway's logarithm alone would lose.
  friend ONNX_EXT_INLINE Vec log1p(Vec a) { return Vec(hn::Log1p(Tag<A>(), a.raw)) + (a - a); }

  friend ONNX_EXT_INLINE A sum_lanes(Vec a) { return hn::ReduceSum(Tag<A>(), a.raw); }
  friend ONNX_EXT_INLINE A min_lanes(Vec a) { return hn::ReduceMin(Tag<A>(), a.raw); }
  friend ONNX_EXT_INLINE A max_lanes(Vec a) { return hn::ReduceMax(Tag<A>(), a.raw); }
};

// How Highway holds a vector's worth of T: the 16-bit types as their bits, in half a register.
template <class T>
using Bits = std::conditional_t<kIsNarrow<T>, uint16_t, T>;
template <class T>
using BitsTag = hn::Rebind<Bits<T>, Tag<Acc<T>>>;
template <class T>
using NarrowTag =
    hn::Rebind<std::conditional_t<std::is_same_v<T, Half>, hwy::float16_t, hwy::bfloat16_t>,
               Tag<float>>;

// Without F16C, Highway widens float16 in software, and reads infinity and NaN as numbers.
template <class T>
constexpr bool kSoftHalf = std::is_same_v<T, Half> && HWY_ARCH_X86 && HWY_TARGET > HWY_AVX2;

template <class T>
ONNX_EXT_INLINE Vec<Acc<T>> from_bits(hn::Vec<BitsTag<T>> bits) {
  if constexpr (kIsNarrow<T>) {
    const Vec<float> x = hn::PromoteTo(Tag<float>(), hn::BitCast(NarrowTag<T>(), bits));
    if constexpr (!kSoftHalf<T>) return x;
    return select(abs(x) < 65536.0f, x,
                  select(abs(x) > 65536.0f, kNaN<float>, x * kInfinity<float>));
  } else {
    return bits;
  }
}

template <class T>
ONNX_EXT_INLINE hn::Vec<BitsTag<T>> to_bits(Vec<Acc<T>> x) {
  if constexpr (kIsNarrow<T>) {
    return hn::BitCast(BitsTag<T>(), hn::DemoteTo(NarrowTag<T>(), x.raw));
  } else {
    return x.raw;
  }
}

// Loads and stores take a count of lanes, and touch no memory past it. Other lanes load as 0.
template <class T>
ONNX_EXT_INLINE Vec<Acc<T>> load(const T* from, int count = kLanes<Acc<T>>) {
  const auto* bits = reinterpret_cast<const Bits<T>*>(from);
  return from_bits<T>(count == kLanes<Acc<T>> ? hn::LoadU(BitsTag<T>(), bits)
                                              : hn::LoadN(BitsTag<T>(), bits, count));
}

ONNX_EXT_INLINE Vec<double> load_as_double(const double* from) { return load(from); }
ONNX_EXT_INLINE Vec<double> load_as_double(const float* from) {
  return hn::PromoteTo(Tag<double>(), hn::LoadU(hn::Rebind<float, Tag<double>>(), from));
}

template <class T>
ONNX_EXT_INLINE Vec<Acc<T>> load(Companion<T> from, int64_t at, int count) {
  return from.visit([&](auto* values) ONNX_EXT_LAMBDA { return load(values + at, count); });
}

template <class T>
ONNX_EXT_INLINE void store(Vec<Acc<T>> x, T* to, int count = kLanes<Acc<T>>) {
  auto* bits = reinterpret_cast<Bits<T>*>(to);
  count == kLanes<Acc<T>> ? hn::StoreU(to_bits<T>(x), BitsTag<T>(), bits)
                          : hn::StoreN(to_bits<T>(x), BitsTag<T>(), bits, count);
}

// Whole numbers that int32 holds.
template <class A>
ONNX_EXT_INLINE auto to_int32(Vec<A> x) {
  const hn::Rebind<int32_t, Tag<A>> tag;
  if constexpr (sizeof(A) == 4) {
    return hn::ConvertInRangeTo(tag, x.raw);
  } else {
    return hn::DemoteInRangeTo(tag, x.raw);
  }
}

// `x` in the first `count` lanes, and `fill` in the rest.
template <class A>
ONNX_EXT_INLINE Vec<A> first_lanes(Vec<A> x, int count, std::type_identity_t<A> fill = 0) {
  return count == kLanes<A> ? x : select(Mask<A>::first(count), x, Vec<A>(fill));
}

// Calls body(i, count) for each vector of [0, size). `count` is a constant in the main loop, so
// only the last call pays for masking.
template <class A, class Body>
ONNX_EXT_INLINE void for_vectors(int64_t size, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes<A> <= size; i += kLanes<A>) body(i, kLanes<A>);
  if (i < size) body(i, static_cast<int>(size - i));
}

}  // namespace ONNX_EXT_BACKEND
}  // namespace onnx_ext
