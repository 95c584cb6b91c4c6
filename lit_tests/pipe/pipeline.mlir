// RUN: attnc-opt %s --split-input-file --pipeline | FileCheck %s

!slot = memref<64x64xf16, {channel = "held", space = "smem"}>
!late = memref<64x64xf16, {channel = "late", space = "smem"}>
!half = tensor<64x64xf16>

// "use" lags: it takes the square of the iteration before, and runs first, as its role lists it.
// CHECK-LABEL: @lagging
// CHECK:       %[[FIRST:[^ ]+]] = arith.muli %c0_i32, %c0_i32 {step = "make"}
// CHECK:       %[[ONE:[^ ]+]] = arith.constant 1 : i32
// CHECK:       %[[LOOP:[^ ,:)]+]]:2 = scf.for %[[I:[^ ,:)]+]] = %[[ONE]] to %arg0 {{.*}} iter_args(%[[SUM:[^ ,:)]+]] = %c0_i32, %[[BEFORE:[^ ,:)]+]] = %[[FIRST]])
// CHECK-NEXT:  %[[NEW:[^ ]+]] = arith.addi %[[SUM]], %[[BEFORE]] {step = "use"}
// CHECK-NEXT:  %[[SQUARE:[^ ]+]] = arith.muli %[[I]], %[[I]] {step = "make"}
// CHECK-NEXT:  scf.yield %[[NEW]], %[[SQUARE]]
// CHECK-NEXT:  tile.stream
// CHECK-NEXT:  %[[LAST:[^ ]+]] = arith.addi %[[LOOP]]#0, %[[LOOP]]#1 {step = "use"}
// CHECK-NEXT:  return %[[LAST]]
module attributes {attn.schedule = {roles = [{name = "all", steps = ["use", "make"]}], lagging = ["use"]}} {
  func.func @lagging(%n: i32) -> i32 {
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    %r = scf.for %i = %c0 to %n step %c1 iter_args(%old = %c0) -> (i32) : i32 {
      %square = arith.muli %i, %i {step = "make"} : i32
      %new = arith.addi %old, %square {step = "use"} : i32
      scf.yield %new : i32
    } {tile.stream = {rows = 64, masked = false}}
    return %r : i32
  }

  // A slot that only leading steps read is released before the last lagging step.
  // CHECK-LABEL: @early_release
  // CHECK:       tile.stream
  // CHECK-NEXT:  "pipe.release"(%arg0)
  // CHECK-NEXT:  "pipe.read"(%arg1)
  // CHECK-NEXT:  arith.addf
  // CHECK-NEXT:  arith.addf
  // CHECK-NEXT:  "pipe.release"(%arg1)
  func.func @early_release(%early: !slot, %late: !late, %x: !half, %n: i32) -> !half {
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    %r = scf.for %i = %c0 to %n step %c1 iter_args(%old = %x) -> (!half) : i32 {
      %a = "pipe.read"(%early) {step = "make"} : (!slot) -> !half
      %b = "pipe.read"(%late) {step = "use"} : (!late) -> !half
      %both = arith.addf %a, %b {step = "use"} : !half
      %new = arith.addf %old, %both {step = "use"} : !half
      scf.yield %new : !half
    } {tile.stream = {rows = 64, masked = false}}
    "pipe.release"(%early) : (!slot) -> ()
    "pipe.release"(%late) : (!late) -> ()
    return %r : !half
  }
}

// -----

// With nothing lagging, the loop stays whole.
// CHECK-LABEL: @in_step
// CHECK-NOT:   arith.muli
// CHECK:       %[[SUM:[^ ]+]] = scf.for %{{[^ ,)]+}} = %c0_i32 to
// CHECK:       return %[[SUM]]
module attributes {attn.schedule = {roles = [{name = "all", steps = ["make", "use"]}]}} {
  func.func @in_step(%n: i32) -> i32 {
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    %r = scf.for %i = %c0 to %n step %c1 iter_args(%old = %c0) -> (i32) : i32 {
      %square = arith.muli %i, %i {step = "make"} : i32
      %new = arith.addi %old, %square {step = "use"} : i32
      scf.yield %new : i32
    } {tile.stream = {rows = 64, masked = false}}
    return %r : i32
  }
}
