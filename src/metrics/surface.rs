//! The surface of a structure: the voxels that a face-connected erosion removes.

use super::is_background;

/// Indices along the three axes, slowest first.
pub type Voxel = [u32; 3];

/// The surfaces of classes 1 to `classes`, each in storage order, from one pass over `labels`.
///
/// Outside the map is background. An axis of length 1 has no faces, or all of a picture would be surface.
pub fn surfaces(labels: &[u8], shape: [usize; 3], classes: usize) -> Vec<Vec<Voxel>> {
    let [_, height, width] = shape;
    let strides = [height * width, width, 1];
    let mut surfaces = vec![Vec::new(); classes];
    for (row, line) in labels.chunks(width).enumerate().filter(|(_, line)| !is_background(line)) {
        for (x, &label) in line.iter().enumerate().filter(|(_, label)| (1..=classes).contains(&usize::from(**label))) {
            let (at, index) = ([row / height, row % height, x], row * width + x);
            let exposed = (0..3).filter(|&axis| shape[axis] > 1).any(|axis| {
                at[axis] == 0
                    || at[axis] + 1 == shape[axis]
                    || labels[index - strides[axis]] != label
                    || labels[index + strides[axis]] != label
            });
            if exposed || labels.len() == 1 {
                surfaces[usize::from(label) - 1].push(at.map(|i| i as u32));
            }
        }
    }
    surfaces
}
