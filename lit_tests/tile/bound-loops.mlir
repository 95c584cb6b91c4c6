// RUN: attnc-opt %s --bound-loops | FileCheck %s

!data = tensor<1x64xf32>
!keep = tensor<1x64xi1>
!keys = tensor<1x64xi32>

// Each lane bounds i + iota over its share of the range. A share may keep a key if its least is below the limit.
// CHECK-LABEL: @prefix
// CHECK:       %[[RANGE:[^ ,:)]+]]:3 = scf.while (%{{[^ ,)]+}} = %c0_i32, %{{[^ ,)]+}} = %arg2,
// CHECK:       nvvm.read.ptx.sreg.tid.x
// CHECK:       %[[START:[^ ]+]] = arith.addi
// CHECK:       %[[FIRST:[^ ]+]] = arith.minsi %[[START]],
// CHECK:       %[[LEAST:[^ ]+]] = arith.addi %[[FIRST]], %c0_i32{{.*}} overflow<nsw>
// CHECK:       %[[MAY:[^ ]+]] = arith.cmpi slt, %[[LEAST]], %arg3
// CHECK:       %[[VOTE:[^ ]+]] = arith.andi %[[MAY]],
// CHECK:       %[[FOUND:[^ ]+]] = nvvm.vote.sync ballot %{{[^ ,)]+}}, %[[VOTE]]
// CHECK-DAG:   math.ctlz %[[FOUND]]
// CHECK-DAG:   math.cttz %[[FOUND]]
// CHECK:       } attributes {step = "plan"}
// CHECK:       scf.for %{{[^ ,)]+}} = %[[RANGE]]#0 to %[[RANGE]]#1
func.func @prefix(%x: !data, %fill: f32, %n: i32, %limit: i32) -> !data {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%old = %x) -> (!data) : i32 {
    %first = "tile.broadcast"(%i) : (i32) -> !keys
    %iota = "tile.iota"() : () -> !keys
    %key = arith.addi %first, %iota overflow<nsw> : !keys
    %end = "tile.broadcast"(%limit) : (i32) -> !keys
    %keep = arith.cmpi slt, %key, %end : !keys
    %new = "tile.mask"(%old, %keep, %fill) : (!data, !keep, f32) -> !data
    scf.yield %new : !data
  } {tile.stream = {rows = 64, masked = true}}
  return %r : !data
}

// A loop whose masks hide only the keys past the end has its bounds already.
// CHECK-LABEL: @unmasked
// CHECK-NOT:   scf.while
// CHECK:       scf.for %{{[^ ,)]+}} = %c0_i32 to %arg2
func.func @unmasked(%x: !data, %keep: !keep, %n: i32, %fill: f32) -> !data {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%old = %x) -> (!data) : i32 {
    %new = "tile.mask"(%old, %keep, %fill) : (!data, !keep, f32) -> !data
    scf.yield %new : !data
  } {tile.stream = {rows = 64, masked = false}}
  return %r : !data
}
