// What a device needs in C++, for a torch that cannot yet take it from Python.

#include <ATen/core/Tensor.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/Types.hpp>

namespace {

constexpr auto kDevice = c10::DeviceType::HPU;

using Guard = c10::impl::NoOpDeviceGuardImpl<kDevice>;

// It has no memory yet: Python points it at some.
at::Tensor empty_tensor(c10::ScalarType dtype) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, c10::Device(kDevice, 0)));
  return at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::HPU), c10::scalarTypeToTypeMeta(dtype));
}

int64_t reduction_code(const c10::intrusive_ptr<c10d::ReduceOp>& reduction) { return reduction->op_; }

}  // namespace

C10_REGISTER_GUARD_IMPL(HPU, Guard);

TORCH_LIBRARY(gaudi_standin, library) {
  library.def("empty_tensor", empty_tensor);
  library.def("reduction_code", reduction_code);
}
