user: |-
  The file solution.py in your working folder holds the start of a Python function:

  {stub}
  Complete the function in that file. Hidden tests will run on the file when you have finished.
