//! Which launches must wait for which. All others may run side by side.

use std::collections::BTreeMap;
use std::ops::Range;

use super::gpu::Launch;

/// Who last wrote some bytes, and who has read them since.
#[derive(Clone, Default)]
struct Users {
    writer: Option<usize>,
    readers: Vec<usize>,
}

/// The users of all memory. An entry holds from its address up to the next entry's.
struct Memory(BTreeMap<u64, Users>);

impl Memory {
    fn users(&mut self, range: &Range<u64>) -> impl Iterator<Item = &mut Users> {
        for address in [range.start, range.end] {
            let before = self.0.range(..=address).next_back().map(|(_, users)| users.clone());
            self.0.insert(address, before.unwrap_or_default());
        }
        self.0.range_mut(range.clone()).map(|(_, users)| users)
    }
}

/// For each launch, the earlier ones that wrote what it uses or read what it writes, arena reuse included. Those that
/// it already waits for through another are left out, since a graph pays for every edge.
pub fn dependencies<'a>(launches: impl IntoIterator<Item = &'a Launch>) -> Vec<Vec<usize>> {
    let mut memory = Memory(BTreeMap::new());
    // For each launch, a bit for every launch that must finish before it.
    let mut ancestors: Vec<Vec<u64>> = Vec::new();
    let waits_of = |(index, launch): (usize, &Launch)| {
        let mut earlier = Vec::new();
        for range in &launch.reads {
            for users in memory.users(range) {
                earlier.extend(users.writer);
                users.readers.push(index);
            }
        }
        for range in &launch.writes {
            for users in memory.users(range) {
                earlier.extend(users.writer.replace(index));
                earlier.append(&mut users.readers);
            }
        }
        earlier.sort_unstable_by(|a, b| b.cmp(a));
        let mut reached = vec![0; index.div_ceil(64)];
        earlier.retain(|&other| {
            let is_new = other != index && reached[other / 64] >> (other % 64) & 1 == 0;
            if is_new {
                reached.iter_mut().zip(&ancestors[other]).for_each(|(own, inherited)| *own |= inherited);
                reached[other / 64] |= 1 << (other % 64);
            }
            is_new
        });
        ancestors.push(reached);
        earlier
    };
    launches.into_iter().enumerate().map(waits_of).collect()
}

/// Links launches into chains, and gives the one before each. A launch is followed by whichever of those that wait for
/// it has the longest way still to go.
pub fn chains(waits_for: &[Vec<usize>]) -> Vec<Option<usize>> {
    // For each launch, the launches on the longest way from it, and the first of them.
    let mut ahead = vec![(0, usize::MAX); waits_for.len()];
    for (index, earlier) in waits_for.iter().enumerate().rev() {
        earlier.iter().for_each(|&other| ahead[other] = ahead[other].max((ahead[index].0 + 1, index)));
    }
    let before =
        |(index, earlier): (usize, &Vec<usize>)| earlier.iter().copied().filter(|&other| ahead[other].1 == index).max();
    waits_for.iter().enumerate().map(before).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_follows_the_longest_way() {
        // 1 and 3 are side branches, which only the last launch waits for.
        let waits_for = [vec![], vec![0], vec![0], vec![2], vec![2], vec![4], vec![1, 3, 5]];
        assert_eq!(chains(&waits_for), [None, None, Some(0), None, Some(2), Some(4), Some(5)]);
    }

    #[test]
    fn launches_wait_only_for_direct_conflicts() {
        let launch = |read: Range<u64>, write: Range<u64>| Launch {
            reads: vec![read],
            writes: vec![write],
            ..Launch::default()
        };
        let launches = [
            launch(0..0, 0..10),
            launch(0..5, 10..20),
            launch(5..10, 20..30),
            // Reads from 1 and 2, and overwrites what 0 wrote and 1 read.
            launch(19..21, 0..1),
            // Reuses bytes that only 2 read.
            launch(40..50, 9..10),
            launch(0..0, 30..40),
        ];
        assert_eq!(dependencies(&launches), [vec![], vec![0], vec![0], vec![2, 1], vec![2], vec![]]);
    }
}
