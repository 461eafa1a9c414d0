#pragma once

#include <cmath>

#include "text.hpp"

#ifdef __CUDACC__
#define TRAIN_LM_KERNEL __device__
#else
#define TRAIN_LM_KERNEL
#endif

// All of the model but its matrix products, written once for both processors. `Math::for_each`
// runs a function for each row and column, in any order.
namespace train_lm::kernels {

/// Row-major, with a row for each example.
struct Matrix {
  float* data;
  std::size_t rows;
  std::size_t columns;

  constexpr float* operator[](std::size_t row) const { return data + row * columns; }
};

template <class Math>
void clear(Math& math, Matrix out) {
  math.for_each(out.rows, out.columns,
                [=] TRAIN_LM_KERNEL(std::size_t row, std::size_t column) { out[row][column] = 0; });
}

template <class Math>
void embed(Math& math, const Example* batch, Matrix table, Matrix out) {
  math.for_each(out.rows, out.columns, [=] TRAIN_LM_KERNEL(std::size_t row, std::size_t column) {
    float sum = 0;
    for (std::size_t position = 0; position < context_bytes; ++position) {
      sum += table[position * vocabulary + batch[row].context[position]][column];
    }
    out[row][column] = sum;
  });
}

template <class Math>
void embed_backward(Math& math, const Example* batch, Matrix incoming, Matrix table) {
  math.for_each(context_bytes, table.columns,
                [=] TRAIN_LM_KERNEL(std::size_t position, std::size_t column) {
                  for (std::size_t row = 0; row < incoming.rows; ++row) {
                    table[position * vocabulary + batch[row].context[position]][column] +=
                        incoming[row][column];
                  }
                });
}

template <class Math>
void normalise(Math& math, Matrix in, Matrix out, float* inverse_rms) {
  math.for_each(in.rows, 1, [=] TRAIN_LM_KERNEL(std::size_t row, std::size_t) {
    float squares = 0;
    for (std::size_t column = 0; column < in.columns; ++column)
      squares += in[row][column] * in[row][column];
    const float inverse = inverse_rms[row] =
        1 / std::sqrt(squares / static_cast<float>(in.columns) + 1e-6F);
    for (std::size_t column = 0; column < in.columns; ++column)
      out[row][column] = in[row][column] * inverse;
  });
}

/// Adds to `sum`.
template <class Math>
void normalise_backward(Math& math, Matrix normal, const float* inverse_rms, Matrix incoming,
                        Matrix sum) {
  math.for_each(sum.rows, 1, [=] TRAIN_LM_KERNEL(std::size_t row, std::size_t) {
    float along = 0;
    for (std::size_t column = 0; column < sum.columns; ++column)
      along += normal[row][column] * incoming[row][column];
    along /= static_cast<float>(sum.columns);
    for (std::size_t column = 0; column < sum.columns; ++column) {
      sum[row][column] += inverse_rms[row] * (incoming[row][column] - along * normal[row][column]);
    }
  });
}

/// Zeroes `values` where `gate` is not positive: a ReLU, and its gradient.
template <class Math>
void rectify(Math& math, Matrix gate, Matrix values) {
  math.for_each(gate.rows, gate.columns, [=] TRAIN_LM_KERNEL(std::size_t row, std::size_t column) {
    values[row][column] = gate[row][column] <= 0 ? 0 : values[row][column];
  });
}

/// Turns logits into their gradient, for the mean over `total` examples.
template <class Math>
void cross_entropy(Math& math, const Example* batch, Matrix logits, float total, float* losses) {
  math.for_each(logits.rows, 1, [=] TRAIN_LM_KERNEL(std::size_t row, std::size_t) {
    float* const values = logits[row];
    float greatest = values[0];
    for (std::size_t at = 1; at < vocabulary; ++at)
      greatest = values[at] > greatest ? values[at] : greatest;
    const float wanted = values[batch[row].next] - greatest;
    float sum = 0;
    for (std::size_t at = 0; at < vocabulary; ++at)
      sum += values[at] = std::exp(values[at] - greatest);
    losses[row] = (std::log(sum) - wanted) / total;
    for (std::size_t at = 0; at < vocabulary; ++at) values[at] /= sum * total;
    values[batch[row].next] -= 1 / total;
  });
}

}  // namespace train_lm::kernels
