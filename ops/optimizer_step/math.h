// The update of one element. V is a scalar on the GPU and a vector on the CPU.
#pragma once

#include "core/scalar.h"
#include "optimizer_step/op.h"

namespace onnx_ext::optimizer_step {

// A row of settings, reduced in float64 to what every element multiplies by.
template <class A>
struct Rule {
  Algorithm algorithm;
  A scale, coupled_decay, decoupled_decay, rate;
  A keep_first, take_first, keep_second, take_second, unbias_second, epsilon;

  Rule() = default;
  ONNX_EXT_INLINE Rule(Algorithm kind, const double* settings, const A* grad_scale)
      : algorithm(kind), scale(grad_scale ? *grad_scale : 1) {
    const double step = settings[kStep], beta1 = settings[kBeta1], beta2 = settings[kBeta2];
    const bool adam = kind == Algorithm::adam || kind == Algorithm::adamw;
    const double decay = kind == Algorithm::adamw ? settings[kWeightDecay] : 0;
    coupled_decay = static_cast<A>(settings[kWeightDecay] - decay);
    decoupled_decay = static_cast<A>(1 - settings[kRate] * decay);
    rate = static_cast<A>(settings[kRate] / (adam ? 1 - pow(beta1, step) : 1));
    keep_first = static_cast<A>(beta1);
    // SGD's momentum starts as the first gradient, undamped.
    take_first = static_cast<A>(adam ? 1 - beta1 : step > 1 ? 1 - beta2 : 1);
    keep_second = static_cast<A>(beta2), take_second = static_cast<A>(1 - beta2);
    unbias_second = static_cast<A>(adam ? 1 / sqrt(1 - pow(beta2, step)) : 1);
    epsilon = static_cast<A>(settings[kEpsilon]);
  }

  // A moment that the algorithm lacks is 0 coming in, and of no use going out.
  template <class V>
  ONNX_EXT_INLINE void apply(V& parameter, V gradient, V& first, V& second) const {
    gradient = gradient * scale;
    if (coupled_decay != 0) gradient += parameter * coupled_decay;
    first = first * keep_first + gradient * take_first;
    V direction = first;
    if (algorithm == Algorithm::nesterov) {
      direction = gradient + first * keep_first;
    } else if (algorithm != Algorithm::sgd) {
      second = second * keep_second + gradient * gradient * take_second;
      direction = first / (sqrt(second) * unbias_second + epsilon);
    }
    parameter = parameter * decoupled_decay - direction * rate;
  }
};

template <class T>
struct Problem {
  using A = Acc<T>;
  Algorithm algorithm;
  int64_t size;
  const double* settings;
  const A* grad_scale;
  const T *parameter, *gradient, *first, *second;
  T *next_parameter, *next_first, *next_second;
  A* health;  // 0, or NaN if some gradient is not finite

  Problem(const OptimizerStep& op, const Call& call)
      : algorithm(op.algorithm),
        size(call.inputs[0].shape.count()),
        settings(call.inputs[2].as<double>() + op.row * kSettings),
        grad_scale(call.inputs[5].as<A>()),
        parameter(call.inputs[0].as<T>()),
        gradient(call.inputs[1].as<T>()),
        first(call.inputs[3].as<T>()),
        second(call.inputs[4].as<T>()),
        next_parameter(call.outputs[0].as<T>()),
        next_first(call.outputs[2].as<T>()),
        next_second(call.outputs[3].as<T>()),
        health(call.outputs[1].as<A>()) {}

  ONNX_EXT_INLINE Rule<A> rule() const { return {algorithm, settings, grad_scale}; }
};

}  // namespace onnx_ext::optimizer_step
