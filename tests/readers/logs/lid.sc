1700000000250000000 33 80 web server 81 open > 
1700000000260000000 33 80 web server 82 poll > fds=3:41 timeout=-1 
1700000000270000000 33 80 web server 81 open < fd=-20(ENOTDIR) name=/file 
1700000000280000000 33 80 web server 82 poll < res=1 
1700000000290000000 33 80 web server 81 close > fd=3 
