// RUN: attnc-opt %s --split-keys | FileCheck %s
// A split has the sections from `start` to `end`. The first `tiles % sections` sections have one tile more.

// CHECK-LABEL: @split
// CHECK:       ^bb0({{.*}}, %[[START:[^ ,:)]+]]: i32, %[[END:[^ ,:)]+]]: i32, %[[SECTIONS:[^ ,:)]+]]: i32):
// CHECK:       %[[TILES:[^ ]+]] = arith.subi %arg1, %arg0 {step = "plan"}
// CHECK:       %[[EACH:[^ ]+]] = arith.divui %[[TILES]], %[[SECTIONS]]
// CHECK:       %[[LONGER:[^ ]+]] = arith.remui %[[TILES]], %[[SECTIONS]]
// CHECK:       %[[EVEN:[^ ]+]] = arith.muli %[[START]], %[[EACH]]
// CHECK:       %[[EXTRA:[^ ]+]] = arith.minsi %[[START]], %[[LONGER]]
// CHECK:       %[[SKIPPED:[^ ]+]] = arith.addi %[[EVEN]], %[[EXTRA]]
// CHECK:       %[[LOWER:[^ ]+]] = arith.addi %[[SKIPPED]], %arg0
// CHECK:       %[[END_EVEN:[^ ]+]] = arith.muli %[[END]], %[[EACH]]
// CHECK:       %[[END_EXTRA:[^ ]+]] = arith.minsi %[[END]], %[[LONGER]]
// CHECK:       %[[COVERED:[^ ]+]] = arith.addi %[[END_EVEN]], %[[END_EXTRA]]
// CHECK:       %[[UPPER:[^ ]+]] = arith.addi %[[COVERED]], %arg0
// CHECK:       scf.for %{{[^ ,)]+}} = %[[LOWER]] to %[[UPPER]]
func.func @split(%lower: i32, %upper: i32) {
  %c1 = arith.constant 1 : i32
  "tile.work"() ({
  ^bb0(%batch: i32, %head: i32, %block: i32, %split: i32, %splits: i32, %partial: i32,
       %start: i32, %end: i32, %sections: i32):
    scf.for %i = %lower to %upper step %c1 : i32 {
    } {tile.stream = {rows = 64, masked = true}}
    gpu.yield
  }) {head_blocks = 4, tokens = 64, streamed_bytes = 256} : () -> ()
  return
}

// CHECK-LABEL: @whole
// CHECK:       scf.for %{{[^ ,)]+}} = %arg0 to %arg1
func.func @whole(%lower: i32, %upper: i32) {
  %c1 = arith.constant 1 : i32
  "tile.work"() ({
  ^bb0(%batch: i32, %head: i32, %block: i32):
    scf.for %i = %lower to %upper step %c1 : i32 {
    } {tile.stream = {rows = 64, masked = true}}
    gpu.yield
  }) {head_blocks = 4, tokens = 64, streamed_bytes = 256} : () -> ()
  return
}
