//! The means of a feature map come from the calls that write it.

use super::Calls;
use crate::backend::call::Dot;
use crate::backend::{Call, View};

/// Values from which a concatenation's means are worth taking piece by piece. A smaller one is still in the cache.
const LARGE_MAP: usize = 1 << 22;

/// Of a concatenation, one piece may be left for the `Dot` to read.
pub fn fold_means(calls: &mut Calls, index: usize) -> Option<()> {
    let Call::Dot(call) = calls.get(index)? else { return None };
    let (x, out) = (call.x.map, call.out);
    (*call == Dot::means(x, out)).then_some(())?;
    let channels_in_x = |piece: View| {
        let first = piece.offset.checked_sub(x.offset)? / x.shape.area();
        Some(first..first + piece.shape.c).filter(|channels| piece.buffer == x.buffer && channels.end <= x.shape.c)
    };

    let (mut fused, mut left, mut covered) = (Vec::new(), Vec::new(), 0);
    for &writer in &calls.writers[x.buffer] {
        let call = calls.get(writer)?;
        let Some(channels) = call.writes().into_iter().find_map(channels_in_x) else { continue };
        covered += channels.len();
        if let Some(call) = call.with_means(out.columns(channels.clone())) {
            fused.push((writer, call));
        } else {
            left.push(Dot::means(x.channels(channels.clone()), out.columns(channels)));
        }
    }
    let pays = fused.len() + left.len() == 1 || x.shape.count() >= LARGE_MAP;
    (covered == x.shape.c && left.len() <= 1 && pays).then_some(())?;
    fused.into_iter().for_each(|(writer, call)| calls.replace(writer, call));
    match left.pop() {
        Some(rest) => calls.replace(index, rest.into()),
        None => drop(calls.remove(index)),
    }
    Some(())
}
