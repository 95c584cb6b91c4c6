// RUN: not attnc-opt %s --split-input-file --place-accumulators 2>&1 | FileCheck %s

!factor = tensor<128x64xf16>
!square = tensor<64x64xf16>
!sum = tensor<128x64xf32>

// CHECK:       error: an accumulator in tensor memory must start at zero and only be rescaled
module attributes {attn.target = {mma = "tcgen05"}, attn.schedule = {roles = []}} {
  func.func @not_from_zero(%a: !factor, %b: !square, %initial: !sum, %n: i32) -> !sum {
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    %r = scf.for %i = %c0 to %n step %c1 iter_args(%old = %initial) -> (!sum) : i32 {
      %new = "tile.dot"(%a, %b, %old) {step = "add"} : (!factor, !square, !sum) -> !sum
      scf.yield %new : !sum
    } {tile.stream = {rows = 64, masked = false}}
    return %r : !sum
  }
}

// -----

!factor = tensor<128x64xf16>
!square = tensor<64x64xf16>
!sum = tensor<128x64xf32>
!per_row = tensor<128x1xf32>

// CHECK:       error: rescale and finish take turns with the MMA on one accumulator
// CHECK-NEXT:  help: give both to the same role
module attributes {
  attn.target = {mma = "tcgen05"},
  attn.schedule = {
    roles = [{name = "fix", steps = ["rescale"]},
             {name = "end", steps = ["finish"]}]}
} {
  func.func @two_roles(%a: !factor, %b: !square, %factor: !per_row, %n: i32) -> !sum {
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    %zero = arith.constant 0.0 : f32
    %zeros = "tile.broadcast"(%zero) : (f32) -> !sum
    %r = scf.for %i = %c0 to %n step %c1 iter_args(%old = %zeros) -> (!sum) : i32 {
      %scaled = "tile.rescale"(%old, %factor) {step = "rescale"} : (!sum, !per_row) -> !sum
      %new = "tile.dot"(%a, %b, %scaled) {step = "add"} : (!factor, !square, !sum) -> !sum
      scf.yield %new : !sum
    } {tile.stream = {rows = 64, masked = false}}
    %negated = arith.negf %r {step = "finish"} : !sum
    return %negated : !sum
  }
}
