// RUN: attnc-opt %s --lower-to-llvm | FileCheck %s
// Loops and arithmetic become LLVM's. An NVVM op with no intrinsic becomes inline PTX.

// CHECK-LABEL: llvm.func @kernel
// CHECK-NOT:   scf.
// CHECK:       llvm.cond_br
// CHECK:       llvm.inline_asm {{.*}}mbarrier.try_wait.parity
// CHECK:       llvm.intr.ctpop
// CHECK:       llvm.add
// CHECK-NOT:   arith.
gpu.module @kernels {
  llvm.func @kernel(%barrier: !llvm.ptr<3>, %n: i32) -> i32 {
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    %r = scf.for %i = %c0 to %n step %c1 iter_args(%old = %c0) -> (i32) : i32 {
      nvvm.mbarrier.try_wait.parity %barrier, %i, %n : !llvm.ptr<3>, i32, i32
      %bits = math.ctpop %i : i32
      %new = arith.addi %old, %bits : i32
      scf.yield %new : i32
    }
    llvm.return %r : i32
  }
}
