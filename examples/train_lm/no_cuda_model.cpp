#include <stdexcept>

#include "model.hpp"

namespace train_lm {

std::unique_ptr<Model> cuda_model(Dimensions /*dimensions*/, unsigned /*local_rank*/) {
  throw std::runtime_error("--device cuda needs a build with nvcc and cuBLAS");
}

}  // namespace train_lm
