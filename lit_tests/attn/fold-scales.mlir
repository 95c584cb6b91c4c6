// RUN: attnc-opt %s --fold-scales | FileCheck %s

!scores = tensor<?x?xf32, "query,key">
!keep = tensor<?x?xi1, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">
!integers = tensor<?x?xi32, "query,key">
!per_row = tensor<?x1xf32, "query">

// A product and a quotient by per-row values cost one product for each score.
// CHECK-LABEL: @chain
// CHECK:       %[[X:[^ ]+]] = "attn.contract"(
// CHECK:       %[[INVERSE:[^ ]+]] = arith.divf %{{[^ ,)]+}}, %arg3 : f32
// CHECK:       %[[SPREAD:[^ ]+]] = "tile.broadcast"(%[[INVERSE]])
// CHECK:       %[[FACTOR:[^ ]+]] = arith.mulf %arg2, %[[SPREAD]] : tensor<?x1xf32, "query">
// CHECK:       %[[WIDE:[^ ]+]] = "tile.broadcast"(%[[FACTOR]])
// CHECK-NEXT:  %[[Y:[^ ]+]] = arith.mulf %[[X]], %[[WIDE]]
// CHECK-NEXT:  return %[[Y]]
func.func @chain(%q: !queries, %k: !keys, %a: !per_row, %b: f32) -> !scores {
  %x = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
  %wide_a = "tile.broadcast"(%a) : (!per_row) -> !scores
  %wide_b = "tile.broadcast"(%b) : (f32) -> !scores
  %y = arith.mulf %wide_a, %x : !scores
  %z = arith.divf %y, %wide_b : !scores
  return %z : !scores
}

// A positive scalar passes through the mask, and becomes the softmax's factor.
// CHECK-LABEL: @positive
// CHECK:       %[[X:[^ ]+]] = "attn.contract"(
// CHECK:       %[[SCALE:[^ ]+]] = "tile.argument"(
// CHECK-NOT:   arith.mulf
// CHECK:       %[[MASKED:[^ ]+]] = "attn.mask"(%[[X]], %arg2)
// CHECK:       "attn.softmax"(%[[MASKED]], %[[SCALE]])
func.func @positive(%q: !queries, %k: !keys, %keep: !keep) -> !scores {
  %x = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
  %scale = "tile.argument"() {formula = "scale", positive = true} : () -> f32
  %wide = "tile.broadcast"(%scale) : (f32) -> !scores
  %y = arith.mulf %x, %wide : !scores
  %masked = "attn.mask"(%y, %keep) : (!scores, !keep) -> !scores
  %one = arith.constant 1.0 : f32
  %p = "attn.softmax"(%masked, %one) : (!scores, f32) -> !scores
  return %p : !scores
}

// A scalar that may be negative would turn the maximum into the minimum, so it stays.
// CHECK-LABEL: @any_sign
// CHECK:       %[[Y:[^ ]+]] = arith.mulf {{.*}} : tensor<?x?xf32, "query,key">
// CHECK:       "attn.softmax"(%[[Y]], %arg2)
func.func @any_sign(%q: !queries, %k: !keys, %factor: f32) -> !scores {
  %x = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
  %scale = "tile.argument"() {formula = "scale"} : () -> f32
  %wide = "tile.broadcast"(%scale) : (f32) -> !scores
  %y = arith.mulf %x, %wide : !scores
  %p = "attn.softmax"(%y, %factor) : (!scores, f32) -> !scores
  return %p : !scores
}

// Two terms' factors are equal though they are read twice, so the sum is multiplied once.
// CHECK-LABEL: @shared_factor
// CHECK:       %[[X:[^ ]+]] = "attn.contract"(
// CHECK:       %[[SUM:[^ ]+]] = arith.addf %[[X]], %arg1
// CHECK:       %[[Y:[^ ]+]] = arith.mulf %[[SUM]],
// CHECK-NEXT:  return %[[Y]]
func.func @shared_factor(%q: !queries, %y: !scores, %head: i32, %k: !keys) -> !scores {
  %x = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
  %a = "tile.lookup"(%head) {array = "t", stored = "f32"} : (i32) -> f32
  %b = "tile.lookup"(%head) {array = "t", stored = "f32"} : (i32) -> f32
  %wide_a = "tile.broadcast"(%a) : (f32) -> !scores
  %wide_b = "tile.broadcast"(%b) : (f32) -> !scores
  %first = arith.mulf %x, %wide_a : !scores
  %second = arith.mulf %y, %wide_b : !scores
  %sum = arith.addf %first, %second : !scores
  return %sum : !scores
}

// A multiple of an integer joins the scores before their scale. A float might overflow if it did.
// CHECK-LABEL: @whole_numbers
// CHECK:       %[[RATIO:[^ ]+]] = arith.divf %arg3,
// CHECK:       arith.subf
// CHECK:       %[[Y:[^ ]+]] = arith.mulf
// CHECK-NOT:   arith.divf
// CHECK:       arith.addf %[[Y]],
func.func @whole_numbers(%q: !queries, %n: !integers, %bias: !scores, %slope: f32, %k: !keys) -> !scores {
  %x = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
  %scale = "tile.argument"() {formula = "scale", positive = true} : () -> f32
  %wide_scale = "tile.broadcast"(%scale) : (f32) -> !scores
  %wide_slope = "tile.broadcast"(%slope) : (f32) -> !scores
  %distance = arith.sitofp %n : !integers to !scores
  %scaled = arith.mulf %x, %wide_scale : !scores
  %penalty = arith.mulf %wide_slope, %distance : !scores
  %y = arith.subf %scaled, %penalty : !scores
  %extra = arith.mulf %bias, %wide_slope : !scores
  %z = arith.addf %y, %extra : !scores
  return %z : !scores
}

// A positive factor commutes with a maximum too, so it is applied once for each row.
// CHECK-LABEL: @maximum
// CHECK:       %[[X:[^ ]+]] = "attn.contract"(
// CHECK:       %[[TOP:[^ ]+]] = "attn.reduce"(%[[X]])
// CHECK:       %[[Y:[^ ]+]] = arith.mulf %[[TOP]],
// CHECK-NEXT:  return %[[Y]]
func.func @maximum(%q: !queries, %k: !keys) -> !per_row {
  %x = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
  %scale = "tile.argument"() {formula = "scale", positive = true} : () -> f32
  %wide = "tile.broadcast"(%scale) : (f32) -> !scores
  %y = arith.mulf %x, %wide : !scores
  %top = "attn.reduce"(%y) {kind = "max", over = "key"} : (!scores) -> !per_row
  return %top : !per_row
}

// Under e4m3 weights, a factor of any sign goes there too. Its sign is applied only if it is negative.
// CHECK-LABEL: @under_e4m3
// CHECK:       %[[X:[^ ]+]] = "attn.contract"(
// CHECK:       %[[SIGNED:[^ ]+]] = "tile.rescale"(%[[X]], {{.*}} {rarely = true}
// CHECK:       %[[SIZE:[^ ]+]] = math.absf %arg2
// CHECK:       %[[FACTOR:[^ ]+]] = arith.maximumf %[[SIZE]]
// CHECK:       "attn.softmax"(%[[SIGNED]], %[[FACTOR]])
func.func @under_e4m3(%q: !queries, %k: !keys, %scale: f32) -> !queries {
  %x = "attn.contract"(%q, %k) {rounded = "e4m3"} : (!queries, !keys) -> !scores
  %wide = "tile.broadcast"(%scale) : (f32) -> !scores
  %y = arith.mulf %x, %wide : !scores
  %one = arith.constant 1.0 : f32
  %weights = "attn.softmax"(%y, %one) : (!scores, f32) -> !scores
  %out = "attn.mix"(%weights, %k) {rounded = "e4m3"} : (!scores, !keys) -> !queries
  return %out : !queries
}
