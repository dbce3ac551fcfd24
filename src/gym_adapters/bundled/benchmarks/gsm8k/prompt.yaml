user: |-
  {question}

  Solve the problem step by step. End with '#### ' and the final number.
