//! Trains and runs networks for medical image segmentation.
