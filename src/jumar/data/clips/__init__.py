"""Captioned clips and still images, from the user's files to the tensors that a video model trains on."""
