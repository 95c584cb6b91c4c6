/* The functions of a bundle that has a backward pass. */

attnc_status attnc_NAME_backward_workspace_bytes(const attnc_NAME_kernel *kernel, const attnc_call *call,
                                                 const attnc_gradients *gradients, size_t *bytes,
                                                 attnc_error *error) {
    return measure(kernel, (struct request){BACKWARD, call, gradients, 1}, bytes, error);
}

attnc_status attnc_NAME_backward(const attnc_NAME_kernel *kernel, const attnc_call *call,
                                 const attnc_gradients *gradients, void *workspace, size_t workspace_bytes,
                                 struct CUstream_st *stream, attnc_error *error) {
    return queue(kernel, (struct request){BACKWARD, call, gradients, 0}, workspace, workspace_bytes, stream, error);
}
