use crate::backend::call::{Matmul, Remix};
use crate::backend::cuda::launcher::{Args, Launcher, THREADS};
use crate::backend::{Matrix, View};

const SIDE: usize = 16;

impl Args<'_, '_> {
    /// A matrix whose columns are the axis that is summed.
    fn factor(self, matrix: Matrix) -> Self {
        self.pointer(matrix.view).ints(matrix.strides()).ints([matrix.activation as i32]).align(8)
    }
}

pub fn matmul(call: &Matmul, launcher: &mut Launcher) {
    let ([rows, depth], [_, columns]) = (call.a.size(), call.b.size());
    let args =
        launcher.kernel("matmul", [rows.div_ceil(SIDE), columns.div_ceil(SIDE), 1]).factor(call.a).factor(call.b.t());
    let args = args.pointers([call.bias, call.slope_at.map(|at| at.view)]).outputs([Some(call.out), call.row_sums]);
    args.ints([rows, columns, depth, call.slope_at.map_or(0, |at| at.activation as usize)]).launch();
}

pub fn remix(call: &Remix, launcher: &mut Launcher) {
    let (shape, count) = (call.out.shape, call.out.shape.n * call.out.shape.area());
    let args =
        launcher.kernel("remix", [count.div_ceil(THREADS), 1, 1]).pointers([call.x, call.addend]).outputs([call.out]);
    let args = args.ints([count, shape.area(), call.x.map_or(0, |x| x.shape.c), shape.c]);
    args.floats(call.weights.into_iter().flatten().chain([call.constant])).launch();
}

pub fn softmax(name: &str, x: View, dy: Option<View>, out: View, launcher: &mut Launcher) {
    let count = x.shape.n * x.shape.area();
    let args = launcher.kernel(name, [count.div_ceil(THREADS), 1, 1]).pointers([Some(x), dy]);
    args.outputs([out]).ints([count, x.shape.area(), x.shape.c]).launch();
}
