// RUN: attnc-opt %s --split-input-file --insert-channels | FileCheck %s

!bytes = tensor<64x32xi8>
!codes = tensor<64x64xf4E2M1FN>
!scales = tensor<64x4xf8E4M3FN>
!places = tensor<64x64xi32>
!picked = tensor<64x64xf8E4M3FN>
!loaded = tensor<64x128xf8E4M3FN>
!flipped = tensor<128x64xf8E4M3FN>

module attributes {attn.target = {mma = "wgmma"}, attn.schedule = {}} {
  // Rows of words lie unswizzled, and are picked from in place. Packed values are a view of their bytes.
  // CHECK-LABEL: @block_scales
  // CHECK:       "pipe.channel"() {depth = 2 : i64, name = "load.s"
  // CHECK:       %[[SCALES:[^ ]+]] = "pipe.wait"() {{.*}} plain = true
  // CHECK-NEXT:  "tile.pick"(%[[SCALES]],
  // CHECK-NEXT:  "pipe.release"(%[[SCALES]])
  // CHECK:       %[[BYTES:[^ ]+]] = "pipe.wait"()
  // CHECK-NEXT:  %[[CODES:[^ ]+]] = "tile.unpack"(%[[BYTES]]) {{.*}} -> memref<64x64xf4E2M1FN
  // CHECK-NEXT:  "pipe.read"(%[[CODES]])
  // CHECK-NEXT:  "pipe.release"(%[[BYTES]])
  func.func @block_scales(%at: i32, %places: !places) {
    "pipe.role"() ({
      %s = "tile.load"(%at, %at, %at, %at, %at) {array = "s", depth = 4, by_words = true} : (i32, i32, i32, i32, i32) -> !scales
      "pipe.send"(%s) {link = "load.s"} : (!scales) -> ()
      %b = "tile.load"(%at, %at, %at, %at, %at) {array = "b", depth = 32} : (i32, i32, i32, i32, i32) -> !bytes
      "pipe.send"(%b) {link = "load.b"} : (!bytes) -> ()
      gpu.yield
    }) {name = "loader", first_warp = 4, warps = 1} : () -> ()
    "pipe.role"() ({
      %s = "pipe.receive"() {link = "load.s"} : () -> !scales
      %picked = "tile.pick"(%s, %places, %places) : (!scales, !places, !places) -> !picked
      %b = "pipe.receive"() {link = "load.b"} : () -> !bytes
      %codes = "tile.unpack"(%b) : (!bytes) -> !codes
      gpu.yield %picked, %codes : !picked, !codes
    }) {name = "widen", first_warp = 0, warps = 4} : () -> ()
    return
  }

  // Bytes are transposed from slot to slot, so the source is held until the copy is over.
  // CHECK-LABEL: @transposed
  // CHECK:       %[[SOURCE:[^ ]+]] = "pipe.wait"()
  // CHECK-NEXT:  %[[FREE:[^ ]+]] = "pipe.acquire"()
  // CHECK-NEXT:  "pipe.copy_transposed"(%[[FREE]], %[[SOURCE]])
  // CHECK-NEXT:  "pipe.commit"(%[[FREE]])
  // CHECK-NEXT:  "pipe.release"(%[[SOURCE]])
  func.func @transposed(%at: i32) {
    "pipe.role"() ({
      %b = "tile.load"(%at, %at, %at, %at, %at) {array = "b", depth = 128} : (i32, i32, i32, i32, i32) -> !loaded
      "pipe.send"(%b) {link = "load.b"} : (!loaded) -> ()
      gpu.yield
    }) {name = "loader", first_warp = 0, warps = 1} : () -> ()
    "pipe.role"() ({
      %b = "pipe.receive"() {link = "load.b"} : () -> !loaded
      %flipped = "tile.transpose_bytes"(%b) : (!loaded) -> !flipped
      "pipe.send"(%flipped) {link = "widen.b"} : (!flipped) -> ()
      gpu.yield
    }) {name = "transpose", first_warp = 1, warps = 2} : () -> ()
    return
  }
}
