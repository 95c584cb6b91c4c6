// RUN: attnc-opt %s --split-keys | FileCheck %s
// The first `tiles % splits` splits take one tile more.

// CHECK-LABEL: @split
// CHECK:       ^bb0(%{{[^ ,)]+}}: i32, %{{[^ ,)]+}}: i32, %{{[^ ,)]+}}: i32, %[[SPLIT:[^ ,:)]+]]: i32, %[[SPLITS:[^ ,:)]+]]: i32,
// CHECK:       %[[TILES:[^ ]+]] = arith.subi %arg1, %arg0 {step = "plan"}
// CHECK:       %[[SHARE:[^ ]+]] = arith.divui %[[TILES]], %[[SPLITS]]
// CHECK:       %[[LONGER:[^ ]+]] = arith.remui %[[TILES]], %[[SPLITS]]
// CHECK:       %[[EVEN:[^ ]+]] = arith.muli %[[SPLIT]], %[[SHARE]]
// CHECK:       %[[EXTRA:[^ ]+]] = arith.minsi %[[SPLIT]], %[[LONGER]]
// CHECK:       %[[SKIPPED:[^ ]+]] = arith.addi %[[EVEN]], %[[EXTRA]]
// CHECK:       %[[LOWER:[^ ]+]] = arith.addi %[[SKIPPED]], %arg0
// CHECK:       %[[IS_LONGER:[^ ]+]] = arith.cmpi slt, %[[SPLIT]], %[[LONGER]]
// CHECK:       %[[ONE:[^ ]+]] = arith.extui %[[IS_LONGER]]
// CHECK:       %[[COUNT:[^ ]+]] = arith.addi %[[SHARE]], %[[ONE]]
// CHECK:       %[[UPPER:[^ ]+]] = arith.addi %[[LOWER]], %[[COUNT]]
// CHECK:       scf.for %{{[^ ,)]+}} = %[[LOWER]] to %[[UPPER]]
func.func @split(%lower: i32, %upper: i32) {
  %c1 = arith.constant 1 : i32
  "tile.work"() ({
  ^bb0(%batch: i32, %head: i32, %block: i32, %split: i32, %splits: i32, %partial: i32):
    scf.for %i = %lower to %upper step %c1 : i32 {
    } {tile.key_loop = {rows = 64, masked = true}}
    gpu.yield
  }) {head_blocks = 4, tokens = 64, key_bytes = 256} : () -> ()
  return
}

// CHECK-LABEL: @whole
// CHECK:       scf.for %{{[^ ,)]+}} = %arg0 to %arg1
func.func @whole(%lower: i32, %upper: i32) {
  %c1 = arith.constant 1 : i32
  "tile.work"() ({
  ^bb0(%batch: i32, %head: i32, %block: i32):
    scf.for %i = %lower to %upper step %c1 : i32 {
    } {tile.key_loop = {rows = 64, masked = true}}
    gpu.yield
  }) {head_blocks = 4, tokens = 64, key_bytes = 256} : () -> ()
  return
}
