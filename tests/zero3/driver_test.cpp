#include "swapline/zero3.hpp"
#include "tests/optimizer/reference.hpp"

namespace swapline::testing {
namespace {

using ::testing::ElementsAre;
using zero3::Placement;

float first_value(std::size_t layer, std::uint64_t index) {
  return static_cast<float>((index * 7 + layer) % 101) / 101;
}

/// A model whose gradient is its weights. It records what it is shown.
class DriverTest : public ::testing::Test {
 protected:
  zero3::Driver open(Placement placement, DType dtype = DType::bf16) {
    std::vector<zero3::Layer> layers;
    for (std::size_t index = 0; index < shapes.size(); ++index) layers.push_back(make_layer(index));
    return {{{.paths = {dir.path()}, .memory = 4_MiB, .durable = true}, dtype, placement},
            rules,
            layers};
  }

  zero3::Layer make_layer(std::size_t index) {
    zero3::Layer layer{.group = index % 2};
    for (const Shape& shape : shapes[index]) {
      layer.parameters.push_back(
          {std::to_string(index) + "." + std::to_string(layer.parameters.size()), shape,
           [index](std::uint64_t first, std::span<float> values) {
             for (float& value : values) value = first_value(index, first++);
           }});
    }
    layer.forward = [this, index](std::span<const ConstTensorView> weights) {
      calls.push_back("f" + std::to_string(index));
      if (index == 0) seen.clear();
      for (const ConstTensorView& view : weights) {
        const auto* bytes = static_cast<const std::uint8_t*>(view.data);
        seen.emplace_back(bytes, bytes + view.bytes());
      }
    };
    layer.backward = [this, index](std::span<const ConstTensorView> weights,
                                   std::span<const TensorView> gradients) {
      calls.push_back("b" + std::to_string(index));
      for (std::size_t at = 0; at < weights.size(); ++at) convert(weights[at], gradients[at]);
    };
    return layer;
  }

  /// The weights after `steps` steps of two micro-batches each.
  std::vector<Bytes> trained_in_ram(DType dtype, int steps) const {
    std::vector<RamParameter> parameters;
    for (std::size_t layer = 0; layer < shapes.size(); ++layer) {
      for (const Shape& shape : shapes[layer]) {
        std::vector<float> values;
        while (values.size() < count_of(shape)) values.push_back(first_value(layer, values.size()));
        parameters.push_back({dtype, dtype, values.size(), layer % 2, narrowed(values, dtype)});
      }
    }
    for (; steps > 0; --steps) {
      for (RamParameter& one : parameters) {
        for (int batch = 0; batch < 2; ++batch) one.accumulate(one.weights, dtype, 0);
      }
      step_in_ram(parameters, rules, {.max_grad_norm = 1});
    }
    std::vector<Bytes> weights;
    for (const RamParameter& one : parameters) weights.push_back(one.weights);
    return weights;
  }

  static void train(zero3::Driver& driver, int steps) {
    for (; steps > 0; --steps) {
      for (int batch = 0; batch < 2; ++batch) {
        driver.forward();
        driver.backward();
      }
      driver.step({.max_grad_norm = 1});
    }
  }

  TempDir dir;
  std::vector<std::vector<Shape>> shapes = {
      {{1001, 1001}, {1001}}, {}, {{3}, {0}, {}}, {{700'001}}};
  std::vector<Rule> rules = {AdamW{.lr = 0.01}, Lion{.lr = 0.01}};
  std::vector<std::string> calls;
  std::vector<Bytes> seen;
};

TEST_F(DriverTest, RunsLayersForwardAndThenInReverse) {
  zero3::Driver driver = open(Placement::nvme);
  driver.forward();
  driver.backward();
  EXPECT_THAT(calls, ElementsAre("f0", "f1", "f2", "f3", "b3", "b2", "b1", "b0"));
  EXPECT_EQ(driver.swapper().info("group0/flat0/rank0").members.at(1).offset, 1001 * 1001);
}

TEST_F(DriverTest, SavingInOnePlacementAndResumingInAnyGivesTheBitsOfRam) {
  for (const DType dtype : {DType::bf16, DType::f32}) {
    const std::vector<Bytes> expected = trained_in_ram(dtype, 5);
    for (const auto& [before, after] : {std::pair(Placement::host, Placement::host),
                                        {Placement::host, Placement::nvme},
                                        {Placement::nvme, Placement::host},
                                        {Placement::nvme, Placement::nvme}}) {
      fs::remove_all(dir.path());
      {
        zero3::Driver driver = open(before, dtype);
        EXPECT_FALSE(driver.resumed());
        train(driver, 3);
        driver.checkpoint().detach();
        train(driver, 1);
      }
      zero3::Driver driver = open(after, dtype);
      EXPECT_TRUE(driver.resumed());
      train(driver, 2);
      driver.forward();
      EXPECT_TRUE(seen == expected) << name_of(dtype);
    }
  }
}

TEST_F(DriverTest, AnIncompleteModelIsRefused) {
  const zero3::DriverOptions options{{.paths = {dir.path()}}};
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {"layer 0"},
                         [&] { zero3::Driver(options, rules, {zero3::Layer{}}); }));
  EXPECT_TRUE(fails_with(ErrorCode::duplicate_id, {"0.0"},
                         [&] { zero3::Driver(options, rules, {make_layer(0), make_layer(0)}); }));
}

}  // namespace
}  // namespace swapline::testing
