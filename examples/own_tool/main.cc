// onnx-opt with one more pass in its default pipeline.
#include <iostream>

#include "onnxopt/driver.h"
#include "square_as_mul.h"

int main(int argc, char** argv) {
  onnxopt::Driver driver;
  driver.passes.Add<SquareAsMul>();
  driver.insert_before = {{"square-as-mul", "assign-devices"}};
  return driver.Main(argc, argv, std::cout, std::cerr);
}
