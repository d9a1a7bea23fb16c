"""What checkpoints are made of: boxes, dtypes, lazy tensors, trees and names. No I/O."""
