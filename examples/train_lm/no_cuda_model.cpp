#include <stdexcept>

#include "model.hpp"

namespace train_lm {

std::unique_ptr<Model> cuda_model(Dimensions /*dimensions*/, unsigned /*local_rank*/) {
  throw std::runtime_error("--device cuda needs a build with nvcc, cuBLAS and a GCC from 12 to 15");
}

}  // namespace train_lm
