"""From one GPU to many: the axes of the mesh, the schedule with its scaling head, and the fullest GPU's memory."""
