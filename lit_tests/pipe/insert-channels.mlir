// RUN: attnc-opt %s --split-input-file --insert-channels | FileCheck %s

!half = tensor<64x64xf16>
!wide = tensor<64x128xf16>
!sum = tensor<64x64xf32>
!per_row = tensor<64x1xf32>

// A load fills its slot, and the MMAs read it in place. It is released after the last of them.
// CHECK-LABEL: @load
// CHECK-NEXT:  "pipe.channel"() {depth = 3 : i64, name = "load.b", space = "smem"}
// CHECK:       %[[FREE:[^ ]+]] = "pipe.acquire"()
// CHECK-NEXT:  "pipe.fill"(%[[FREE]], %arg1, %arg1, %arg1, %arg1, %arg1) {array = "b", depth = 128 : i64, page_size = 16
// CHECK-NEXT:  "pipe.commit"(%[[FREE]])
// CHECK:       %[[FULL:[^ ]+]] = "pipe.wait"()
// CHECK:       %[[LEFT:[^ ]+]] = "tile.slice"(%[[FULL]])
// CHECK:       "tile.dot"(%arg0, %[[LEFT]])
// CHECK-NOT:   "pipe.release"
// CHECK:       %[[RIGHT:[^ ]+]] = "tile.slice"(%[[FULL]]) {start = 64 {{.*}} column = 64
// CHECK:       "tile.dot"(%arg0, %[[RIGHT]],
// CHECK-NEXT:  "pipe.release"(%[[FULL]])
module attributes {attn.target = {mma = "wgmma"}, attn.schedule = {rings = [{steps = ["load"], depth = 3}]}} {
  func.func @load(%a: !half, %at: i32) {
    "pipe.role"() ({
      %b = "tile.load"(%at, %at, %at, %at, %at) {array = "b", depth = 128, page_size = 16} : (i32, i32, i32, i32, i32) -> !wide
      "pipe.send"(%b) {link = "load.b"} : (!wide) -> ()
      gpu.yield
    }) {name = "loader", first_warp = 4, warps = 1} : () -> ()
    "pipe.role"() ({
      %b = "pipe.receive"() {link = "load.b"} : () -> !wide
      %left = "tile.slice"(%b) : (!wide) -> !half
      %first = "tile.dot"(%a, %left) : (!half, !half) -> !sum
      %right = "tile.slice"(%b) {start = 64} : (!wide) -> !half
      %second = "tile.dot"(%a, %right, %first) : (!half, !half, !sum) -> !sum
      gpu.yield %second : !sum
    }) {name = "math", first_warp = 0, warps = 4} : () -> ()
    return
  }

  // Other values are copied in and out, so their slot is free at once.
  // CHECK-LABEL: @copied
  // CHECK-DAG:   "pipe.channel"() {depth = 2 : i64, name = "vector"
  // CHECK-DAG:   "pipe.channel"() {depth = 4 : i64, name = "scalars"
  // CHECK:       %[[FREE:[^ ]+]] = "pipe.acquire"()
  // CHECK-NEXT:  "pipe.write"(%[[FREE]], %arg0)
  // CHECK-NEXT:  "pipe.commit"(%[[FREE]])
  // CHECK:       %[[FREE:[^ ]+]] = "pipe.acquire"() : () -> memref<1x2xi32,
  // CHECK-NEXT:  "pipe.write"(%[[FREE]], %arg1, %arg2)
  // CHECK:       %[[FULL:[^ ]+]] = "pipe.wait"()
  // CHECK-NEXT:  %[[VECTOR:[^ ]+]] = "pipe.read"(%[[FULL]])
  // CHECK-NEXT:  "pipe.release"(%[[FULL]])
  // CHECK:       %[[FULL:[^ ]+]] = "pipe.wait"()
  // CHECK-NEXT:  %[[SCALARS:[^ ,:)]+]]:2 = "pipe.read"(%[[FULL]])
  // CHECK-NEXT:  "pipe.release"(%[[FULL]])
  // CHECK-NEXT:  gpu.yield %[[VECTOR]], %[[SCALARS]]#0, %[[SCALARS]]#1
  func.func @copied(%vector: !per_row, %x: i32, %y: i32) {
    "pipe.role"() ({
      "pipe.send"(%vector) {link = "vector"} : (!per_row) -> ()
      "pipe.send"(%x, %y) {link = "scalars"} : (i32, i32) -> ()
      gpu.yield
    }) {name = "maker", first_warp = 0, warps = 1} : () -> ()
    "pipe.role"() ({
      %got = "pipe.receive"() {link = "vector"} : () -> !per_row
      %a, %b = "pipe.receive"() {link = "scalars"} : () -> (i32, i32)
      gpu.yield %got, %a, %b : !per_row, i32, i32
    }) {name = "user", first_warp = 1, warps = 1} : () -> ()
    return
  }
}

// -----

!half = tensor<64x64xf16>

// Links that share a ring say what each slot is for.
// CHECK-LABEL: @shared
// CHECK-NEXT:  "pipe.channel"() {depth = 4 : i64, name = "a+b", space = "smem"}
// CHECK-NEXT:  "pipe.role"
// CHECK:       "pipe.acquire"() {item = "a"}{{.*}}channel = "a+b"
// CHECK:       "pipe.acquire"() {item = "b"}{{.*}}channel = "a+b"
// CHECK:       "pipe.wait"() {item = "a"}
// CHECK:       "pipe.wait"() {item = "b"}
module attributes {
  attn.target = {mma = "wgmma"},
  attn.schedule = {rings = [{steps = ["a", "b"], depth = 4, shared = true}]}
} {
  func.func @shared(%x: !half) {
    "pipe.role"() ({
      "pipe.send"(%x) {link = "a"} : (!half) -> ()
      "pipe.send"(%x) {link = "b"} : (!half) -> ()
      gpu.yield
    }) {name = "maker", first_warp = 0, warps = 4} : () -> ()
    "pipe.role"() ({
      %a = "pipe.receive"() {link = "a"} : () -> !half
      %b = "pipe.receive"() {link = "b"} : () -> !half
      gpu.yield %a, %b : !half, !half
    }) {name = "user", first_warp = 4, warps = 4} : () -> ()
    return
  }
}

// -----

!half = tensor<64x64xf16>
!sum = tensor<64x64xf32>

// A chain of products adds up in one slot of tensor memory. The first overwrites it.
// CHECK-LABEL: @chain
// CHECK-NEXT:  "pipe.channel"() {depth = 1 : i64, name = "product", space = "tmem"}
// CHECK:       %[[SLOT:[^ ]+]] = "pipe.acquire"()
// CHECK:       "pipe.dot_into"(%arg0, %arg1, %[[SLOT]], %false)
// CHECK:       "pipe.dot_into"(%arg1, %arg0, %[[SLOT]], %true)
// CHECK-NEXT:  "pipe.commit"(%[[SLOT]])
module attributes {attn.target = {mma = "tcgen05"}} {
  func.func @chain(%a: !half, %b: !half) {
    "pipe.role"() ({
      %first = "tile.dot"(%a, %b) : (!half, !half) -> !sum
      %second = "tile.dot"(%b, %a, %first) : (!half, !half, !sum) -> !sum
      "pipe.send"(%second) {link = "product"} : (!sum) -> ()
      gpu.yield
    }) {name = "mma", first_warp = 4, warps = 1} : () -> ()
    "pipe.role"() ({
      %got = "pipe.receive"() {link = "product"} : () -> !sum
      gpu.yield %got : !sum
    }) {name = "user", first_warp = 0, warps = 4} : () -> ()
    return
  }
}

// -----

!whole = tensor<64x128xf16>
!keys = tensor<32x64xf16>
!sum = tensor<64x32xf32>

// To the MMA, a held operand has half of its depth. Each CTA's sums have columns of their own until they are read.
// CHECK-LABEL: @halved
// CHECK:       "pipe.read"(%{{[^ ,)]+}}) {adds_halves = true} {{.*}} -> tensor<64x32xf32>
// CHECK:       %[[HELD:[^ ]+]] = "pipe.wait"() : () -> memref<64x128xf16, {channel = "hold.q", space = "tmem"}>
// CHECK:       %[[HALF:[^ ]+]] = "tile.slice"(%[[HELD]]) {{.*}} -> memref<64x64xf16, {channel = "hold.q", plain = true, space = "tmem"}>
// CHECK:       %[[SUMS:[^ ]+]] = "pipe.acquire"() : () -> memref<64x64xf32,
// CHECK-NEXT:  "pipe.dot_into"(%[[HALF]], %arg1, %[[SUMS]], %false) {ctas = 2 : i64, transposed = true}
module attributes {attn.target = {mma = "tcgen05"}, attn.schedule = {halve_depth = true}} {
  func.func @halved(%q: !whole, %k: !keys) {
    "pipe.role"() ({
      "pipe.send"(%q) {link = "hold.q"} : (!whole) -> ()
      %got = "pipe.receive"() {link = "product"} : () -> !sum
      gpu.yield %got : !sum
    }) {name = "user", first_warp = 0, warps = 4} : () -> ()
    "pipe.role"() ({
      %held = "pipe.receive"() {link = "hold.q"} : () -> !whole
      %product = "tile.dot"(%held, %k) {ctas = 2, halved = true, transposed = true} : (!whole, !keys) -> !sum
      "pipe.send"(%product) {link = "product"} : (!sum) -> ()
      gpu.yield
    }) {name = "mma", first_warp = 4, warps = 1} : () -> ()
    return
  }
}
