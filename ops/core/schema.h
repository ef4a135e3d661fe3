// How an operator declares its inputs, outputs and attributes. Hosts read nothing else about it.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "core/tensor.h"

namespace onnx_ext {

// Flags of an input. The first six say which types it takes.
enum InputFlag : unsigned {
  kReal = 1 << 0,          // any floating-point type
  kSame = 1 << 1,          // the first input's type
  kWide = 1 << 2,          // the type that the first input is computed in
  kIndex = 1 << 3,         // int32 or int64
  kSizes = 1 << 4,         // an int64 vector that stays on the host and shapes an output
  kDouble = 1 << 5,        // float64
  kOptional = 1 << 6,      // may be left out
  kChannelsLast = 1 << 7,  // is also read in place with dimension 1 innermost
};

struct Input {
  const char* name;
  unsigned flags;
  const char* hint = "";  // follows the error for a wrong type
};

enum OutputFlag : unsigned {
  kWidened = 1 << 0,     // float32 where `like` is 16-bit
  kSameLayout = 1 << 1,  // channels-last where `like` is
};

// Any output may be left unwired, and is then not computed.
struct Output {
  const char* name;
  int like;  // the input whose type it has
  unsigned flags = 0;

  DType dtype(DType of_like) const { return flags & kWidened ? widened(of_like) : of_like; }
};

using AttributeValue = std::variant<int64_t, double, std::string>;

struct Attribute {
  const char* name;
  AttributeValue value;
};

struct Schema {
  const char* name;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::vector<Attribute> attributes;  // with their defaults
  bool portable = false;              // has a body in standard operators, and so numbered aliases
};

// One node's attributes: the schema's list, with the node's values of the same types.
class Attributes {
 public:
  explicit Attributes(std::vector<Attribute> values) : values_(std::move(values)) {}

  template <class T>
  const T& get(std::string_view name) const {
    for (const Attribute& attribute : values_) {
      if (attribute.name == name) return std::get<T>(attribute.value);
    }
    fail<std::logic_error>("the schema has no attribute ", name);
  }

  template <class T>
  T within(std::string_view name, T low, T high) const {
    const T value = get<T>(name);
    require(value >= low && value <= high, name, " is ", value, ", but takes ", low, " to ", high);
    return value;
  }

  bool flag(std::string_view name) const { return within<int64_t>(name, 0, 1) == 1; }

  template <class T>
  T choice(std::string_view name, std::initializer_list<std::pair<const char*, T>> choices) const {
    const std::string& value = get<std::string>(name);
    std::string known;
    for (const auto& [spelling, meaning] : choices) {
      if (value == spelling) return meaning;
      known.append(known.empty() ? "" : ", ").append(spelling);
    }
    fail(name, " is '", value, "', but takes one of: ", known);
  }

 private:
  std::vector<Attribute> values_;
};

}  // namespace onnx_ext
