// RUN: attnc-opt %s --check-registers | FileCheck %s
// Budgets that use every register of the launch are accepted. The idle warps of a warpgroup count too.

// CHECK: name = "large", registers = 232
// CHECK: name = "small", registers = 40
func.func @exact_fit() {
  "pipe.role"() ({
    gpu.yield
  }) {name = "large", first_warp = 0, warps = 8, registers = 232} : () -> ()
  "pipe.role"() ({
    gpu.yield
  }) {name = "small", first_warp = 8, warps = 1, registers = 40} : () -> ()
  return
}
