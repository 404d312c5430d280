// The whole bridge is one translation unit, because parsing libtorch's headers is most of the compile time.
#include "allocator.cpp"
#include "autograd.cpp"
#include "devices.cpp"
#include "host.cpp"
#include "operators.cpp"
#include "placement.cpp"
#include "products.cpp"
#include "tensors.cpp"
