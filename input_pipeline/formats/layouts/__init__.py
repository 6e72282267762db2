"""Works out where the images, masks, labels and splits lie in a folder.

A layout is given by the user, recognised as a published one, or inferred from split and class folders.
"""
