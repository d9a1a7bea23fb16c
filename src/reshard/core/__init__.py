"""What checkpoints are made of: boxes, dtypes, lazy tensors, trees and errors. No I/O."""
