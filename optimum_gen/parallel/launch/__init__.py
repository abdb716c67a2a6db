"""Starts a script on several ranks, and ends them all when one fails.

supervisor      the user's process: names the first fault, and tells every host when to stop
  host          one for each host, over ssh if there are several: checks the host, and ends its processes.
                It forks once, so that either half can clean up when the other is killed
    launcher    serves the ranks' store, and runs DeepSpeed's launcher, torchrun or mpirun
      rank      one for each rank: reports how its script ended
        script  the user's script, and a thread that notices when it waits for a rank that has left

Only `launcher` and the user's script import torch.
"""
