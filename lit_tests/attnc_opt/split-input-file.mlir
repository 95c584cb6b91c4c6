// RUN: not attnc-opt %s --split-input-file 2>&1 | FileCheck %s
// A part that fails does not stop the next, and its error has the line in the whole file.

// CHECK: func.func @before
func.func @before() {
  return
}

// -----

// CHECK: :[[@LINE+1]]: error: pipe.channel: needs at least one slot
"pipe.channel"() {name = "ring", space = "smem", depth = 0} : () -> ()

// -----

// CHECK: func.func @after
func.func @after() {
  return
}
