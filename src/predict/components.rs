//! Keeping each class's largest connected component.

/// Sets to background all but the largest face-connected component of each class. Of equals, the first stays.
pub fn keep_largest(labels: &mut [u8], shape: [usize; 3]) {
    let mut unvisited = labels.to_vec();
    // For each class, the size and one voxel of its largest component so far.
    let mut largest = [(0, 0); 256];
    for seed in 0..labels.len() {
        let class = usize::from(unvisited[seed]);
        if class != 0 {
            let size = erase(&mut unvisited, shape, seed);
            let loser = if size > largest[class].0 {
                std::mem::replace(&mut largest[class], (size, seed))
            } else {
                (size, seed)
            };
            if loser.0 > 0 {
                erase(labels, shape, loser.1);
            }
        }
    }
}

/// Zeroes the component that holds `seed`, and returns its size. Breadth first, so only its front is in memory.
fn erase(labels: &mut [u8], shape: [usize; 3], seed: usize) -> usize {
    let class = std::mem::take(&mut labels[seed]);
    let (mut front, mut size) = (std::collections::VecDeque::from([seed]), 0);
    while let Some(index) = front.pop_front() {
        size += 1;
        for (length, stride) in shape.into_iter().zip([shape[1] * shape[2], shape[2], 1]) {
            let at = index / stride % length;
            let neighbours = [(at > 0).then(|| index - stride), (at + 1 < length).then_some(index + stride)];
            for neighbour in neighbours.into_iter().flatten() {
                if labels[neighbour] == class {
                    labels[neighbour] = 0;
                    front.push_back(neighbour);
                }
            }
        }
    }
    size
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn components_join_through_faces_and_slices_but_not_corners_or_row_ends() {
        let mut labels = [[[1, 0, 0, 1], [1, 0, 2, 0], [0, 1, 0, 2]], [[0, 0, 1, 1], [0, 0, 0, 0], [2, 0, 0, 2]]];
        keep_largest(labels.as_flattened_mut().as_flattened_mut(), [2, 3, 4]);
        assert_eq!(labels, [[[0, 0, 0, 1], [0, 0, 0, 0], [0, 0, 0, 2]], [[0, 0, 1, 1], [0, 0, 0, 0], [0, 0, 0, 2]]]);
    }
}
